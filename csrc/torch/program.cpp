// _C.Program: a prepared model. It is no operator, since boxing its hundreds of arrays would cost
// more than a row does.
#include "core/program.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "torch/devices.h"
#include "torch/forest.h"

namespace py = pybind11;

namespace deeptlf {
namespace {

Span span_of(const py::tuple& span) {
  return {span[0].cast<int64_t>(), span[1].cast<int64_t>(), span[2].cast<int64_t>(),
          span[3].cast<int64_t>()};
}

template <class T = void>
const T* data_of(const py::object& array) {
  return array.is_none() ? nullptr : static_cast<const T*>(array.cast<py::array>().data());
}

// A view of one of a Forest's arrays. Of those that no kernel reads, only the shape counts.
Tensor borrowed(const py::array& array) {
  const std::vector<int64_t> sizes(array.shape(), array.shape() + array.ndim());
  std::vector<int64_t> strides(array.strides(), array.strides() + array.ndim());
  for (int64_t& stride : strides) stride /= array.itemsize();
  const ScalarType type = array.dtype().is(py::dtype::of<int32_t>())   ? ScalarType::Int
                          : array.dtype().is(py::dtype::of<int64_t>()) ? ScalarType::Long
                          : array.dtype().is(py::dtype::of<float>())   ? ScalarType::Float
                                                                       : ScalarType::Byte;
  return torch::stable::from_blob(const_cast<void*>(array.data()), sizes, strides,
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), type);
}

Step step_of(const py::handle& s) {
  Step step{StepKind(s.attr("kind").cast<int>()),
            span_of(s.attr("source")),
            span_of(s.attr("out")),
            s.attr("size").cast<int64_t>(),
            s.attr("number").cast<int64_t>(),
            data_of(s.attr("weight")),
            data_of(s.attr("bias")),
            data_of<int32_t>(s.attr("indices"))};
  ForestTensors fields;
  for (const py::handle field : s.attr("forest"))
    fields.push_back(borrowed(field.cast<py::array>()));
  if (!fields.empty()) step.forest = forest_of(fields, fields[0]);
  if (step.kind == StepKind::kHardForest) step.trees = trees_of(fields, fields.at(0));
  return step;
}

class Program {
 public:
  Program(const py::tuple& steps, bool doubles, int64_t columns, int64_t outputs)
      : owner_(steps),
        columns_(columns),
        params_{.dtype = doubles ? Dtype::kFloat64 : Dtype::kFloat32, .outputs = outputs} {
    for (const py::handle step : steps) steps_.push_back(step_of(step));
  }

  template <class T>
  py::array_t<double> run(const py::array_t<T, py::array::c_style>& x) const {
    if (x.ndim() != 2 || x.shape(1) < columns_) fail("x must have shape [rows, ", columns_, "]");
    py::array_t<double> out({int64_t(x.shape(0)), params_.outputs});
    ProgramParams p = params_;
    p.x = {x.data(),   sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64,
           x.shape(0), x.shape(1),
           x.shape(1), 1};
    p.steps = steps_.data(), p.n_steps = steps_.size(), p.result = out.mutable_data();
    if (p.x.rows) {
      const py::gil_scoped_release unlocked;
      run_on_cpu(cpu::active().program, p);
    }
    return out;
  }

 private:
  py::tuple owner_;  // of every array
  int64_t columns_;
  ProgramParams params_;
  std::vector<Step> steps_;
};

}  // namespace

void add_program(py::module_& module) {
  py::class_<Program>(module, "Program")
      .def(py::init<const py::tuple&, bool, int64_t, int64_t>())
      .def("__call__", &Program::run<float>)
      .def("__call__", &Program::run<double>);
}

}  // namespace deeptlf
