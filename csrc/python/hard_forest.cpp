// hard_forest and leaf_index on arrays, without the GIL.
#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "python/forest.h"

namespace deeptlf {
namespace {

HardForestParams routing(NativeForest& forest, const py::array& x, const cpu::Kernels& kernels) {
  HardForestParams p{.x = matrix_of("x", x, forest.forest.n_features),
                     .forest = forest.forest,
                     .trees = forest.trees};
  p.folds = forest.folds(kernels, p.x);
  return p;
}

py::array run(cpu::Kernel<HardForestParams>* kernel, HardForestParams p, py::array out,
              int64_t threads) {
  p.out = out.mutable_data();
  if (p.x.rows) {
    const py::gil_scoped_release unlocked;
    kernel(p, cpu::own_threads(threads));
  }
  return out;
}

// `bias` is [outputs], or [rows, outputs].
template <class T>
py::array sum(NativeForest& forest, const py::array& x, const py::array& leaves,
              const py::array& bias, const py::object& tree_output, int64_t threads) {
  const cpu::Kernels& kernels = cpu::active();
  HardForestParams p = routing(forest, x, kernels);
  p.dtype = dtype_of("leaves", leaves);
  p.outputs = bias.shape(bias.ndim() - 1);
  if (!p.outputs) throw py::value_error("bias has no outputs");
  p.bias_stride = bias.ndim() > 1 ? p.outputs : 0;
  p.tree_output = data_of<int32_t>("tree_output", tree_output, p.trees.n_trees);
  p.leaves = data_of<T>("leaves", leaves, p.n_leaves() * p.width());
  p.bias = data_of<T>("bias", bias, p.bias_stride ? p.x.rows * p.outputs : p.outputs);
  return run(kernels.hard_forest, p, py::array_t<T>({p.x.rows, p.outputs}), threads);
}

py::array hard_forest(NativeForest& forest, const py::array& x, const py::array& leaves,
                      const py::array& bias, const py::object& tree_output, int64_t threads) {
  const auto typed = leaves.itemsize() == 4 ? sum<float> : sum<double>;
  return typed(forest, x, leaves, bias, tree_output, threads);
}

py::array leaf_index(NativeForest& forest, const py::array& x, int64_t threads) {
  const cpu::Kernels& kernels = cpu::active();
  const HardForestParams p = routing(forest, x, kernels);
  const py::array_t<int32_t> out({p.x.rows, int64_t(p.trees.n_trees)});
  return run(kernels.leaf_index, p, out, threads);
}

}  // namespace

void add_hard_forest(py::module_& module) {
  module.def("hard_forest", hard_forest);
  module.def("leaf_index", leaf_index);
}

}  // namespace deeptlf
