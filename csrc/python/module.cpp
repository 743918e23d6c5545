// deeptlf_kernels._C. Loading it also registers the operators of csrc/torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/flatten.h"
#include "cpu/dispatch.h"

namespace py = pybind11;

namespace deeptlf {
void add_program(py::module_& module);
}

namespace {

using Indices = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

std::span<const int64_t> span_of(const Indices& array) {
  return {array.data(), size_t(array.size())};
}

template <class T>
py::array_t<T> array_of(const std::vector<T>& values) {
  return py::array_t<T>(values.size(), values.data());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using namespace deeptlf;
  module.def("breadth_first", [](const Indices& start, const Indices& left, const Indices& right) {
    const FlatTrees flat = breadth_first(span_of(start), span_of(left), span_of(right));
    return py::make_tuple(array_of(flat.nodes), array_of(flat.leaves), array_of(flat.roots),
                          array_of(flat.children));
  });
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", [] { return cpu::active().name; });
  module.def("use_instruction_set", cpu::use_instruction_set);
  add_program(module);
  module.attr("has_cuda") = bool(DEEPTLF_CUDA);
}
