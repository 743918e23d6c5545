// deeptlf_runtime._native: the forests' CPU kernels on NumPy arrays, with no PyTorch.
#include "core/flatten.h"
#include "python/forest.h"
#include "python/instruction_sets.h"

namespace deeptlf {

void add_cells(py::module_& module);
void add_derived(py::module_& module);
void add_hard_forest(py::module_& module);
void add_links(py::module_& module);
void add_records(py::module_& module);
void add_tree_shap(py::module_& module);

namespace {

using Indices = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

std::span<const int64_t> span_of(const Indices& array) {
  return {array.data(), size_t(array.size())};
}

template <class T>
py::array_t<T> array_of(const std::vector<T>& values) {
  return py::array_t<T>(values.size(), values.data());
}

py::tuple flatten(const Indices& start, const Indices& left, const Indices& right) {
  const FlatTrees flat = breadth_first(span_of(start), span_of(left), span_of(right));
  return py::make_tuple(array_of(flat.nodes), array_of(flat.leaves), array_of(flat.roots),
                        array_of(flat.children));
}

}  // namespace
}  // namespace deeptlf

PYBIND11_MODULE(_native, module) {
  using namespace deeptlf;
  add_instruction_sets(module);
  add_cells(module);
  module.def("breadth_first", flatten);
  py::class_<NativeForest>(module, "Forest").def(py::init<const py::object&, const py::object&>());
  add_derived(module);
  add_hard_forest(module);
  add_links(module);
  add_records(module);
  add_tree_shap(module);
}
