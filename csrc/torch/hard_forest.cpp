// leaf_index, and the kernels of hard_forest, whose public operator is in
// deeptlf_kernels/ops/hard_forest.py. A call may come straight here, so every argument is checked.
#include "torch/devices.h"
#include "torch/forest.h"

namespace deeptlf {
namespace {

using Optional = std::optional<Tensor>;

// Keeps contiguous copies alive for as long as `p` points at them.
class HardForest {
 public:
  HardForestParams p;

  HardForest(const Tensor& x, const ForestTensors& forest, const Optional& threshold)
      : p{.x = matrix_of("x", x), .forest = forest_of(forest, x), .trees = trees_of(forest, x)},
        x_(x) {
    check_columns(p.x, p.forest);
    p.threshold = data<float>("threshold", threshold, {p.forest.n_nodes}, ScalarType::Float);
  }

  void set_outputs(const Tensor& like, int64_t outputs, const Optional& tree_output) {
    if (outputs < 1) fail("leaves and bias must have at least one output");
    p.dtype = arithmetic_dtype("leaves", like);
    p.outputs = outputs;
    p.tree_output = data<int32_t>("tree_output", tree_output, {p.trees.n_trees}, ScalarType::Int);
  }

  template <class T = void>
  const T* data(const char* name, const Optional& t, Shape shape, ScalarType type) {
    if (!t) return nullptr;
    check(name, *t, shape, type, x_);
    const Tensor& held = t->is_contiguous() ? *t : copies_.emplace_back(dense(*t));
    return static_cast<const T*>(held.const_data_ptr());
  }

 private:
  const Tensor& x_;
  std::vector<Tensor> copies_;
};

Tensor leaf_index(const Tensor& x, const ForestTensors& forest) {
  HardForestParams p = HardForest(x, forest, {}).p;
  Tensor out = allocate(x, {p.x.rows, p.trees.n_trees}, ScalarType::Int);
  p.out = out.mutable_data_ptr();
  if (p.x.rows) DEEPTLF_RUN(leaf_index, p, x, cuda::hard_forest_workspace);
  return out;
}

Tensor hard_forest(const Tensor& x, const ForestTensors& forest, const Tensor& leaves,
                   Optional bias, Optional tree_output, Optional threshold) {
  HardForest call(x, forest, threshold);
  HardForestParams& p = call.p;
  if (leaves.dim() != 2) fail("leaves must have shape [leaves, outputs], got ", describe(leaves));
  if (tree_output && !bias) fail("tree_output needs a bias, which gives the number of outputs");
  call.set_outputs(leaves, tree_output ? bias->numel() : leaves.size(1), tree_output);
  p.leaves = call.data("leaves", leaves, {p.n_leaves(), p.width()}, leaves.scalar_type());
  p.bias = call.data("bias", bias, {p.outputs}, leaves.scalar_type());
  Tensor out = allocate(x, {p.x.rows, p.outputs}, leaves.scalar_type());
  p.out = out.mutable_data_ptr();
  if (p.x.rows) DEEPTLF_RUN(hard_forest, p, x, cuda::hard_forest_workspace);
  return out;
}

Tensor hard_forest_backward(const Tensor& grad, const Tensor& x, const ForestTensors& forest,
                            Optional tree_output, Optional threshold) {
  HardForest call(x, forest, threshold);
  HardForestParams& p = call.p;
  call.set_outputs(grad, matrix_of("grad", grad).columns, tree_output);
  p.grad = call.data("grad", grad, {p.x.rows, p.outputs}, grad.scalar_type());
  Tensor out = gradient(grad, {p.n_leaves(), p.width()}, p.out);
  if (p.x.rows) DEEPTLF_RUN(hard_forest_backward, p, x, cuda::hard_forest_workspace);
  return out;
}

void add_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("leaf_index", TORCH_BOX(&leaf_index));
  m.impl("_hard_forest_fused", TORCH_BOX(&hard_forest));
  m.impl("_hard_forest_fused_backward", TORCH_BOX(&hard_forest_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def("leaf_index(Tensor x, Tensor[] forest) -> Tensor");
  m.def(
      "_hard_forest_fused(Tensor x, Tensor[] forest, Tensor leaves, Tensor? bias=None, "
      "Tensor? tree_output=None, Tensor? threshold=None) -> Tensor");
  m.def(
      "_hard_forest_fused_backward(Tensor grad, Tensor x, Tensor[] forest, Tensor? tree_output, "
      "Tensor? threshold) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) { add_kernels(m); }
#if DEEPTLF_CUDA
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CUDA, m) { add_kernels(m); }
#endif

}  // namespace deeptlf
