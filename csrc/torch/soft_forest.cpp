// The kernels of soft_forest. Its public operator is in deeptlf_kernels/ops/soft_forest.py.
#include "torch/devices.h"
#include "torch/forest.h"

namespace deeptlf {
namespace {

using Optional = std::optional<Tensor>;

// Keeps the contiguous parameters alive for as long as `p` points at them.
struct SoftForest {
  Tensor threshold, sharpness, leaves;
  Optional tree_output;
  SoftForestParams p;

  SoftForest(const Tensor& x, const ForestTensors& forest, const Tensor& t, const Tensor& s,
             const Tensor& l, const Optional& o, int64_t outputs)
      : threshold(dense(t)),
        sharpness(dense(s)),
        leaves(dense(l)),
        p{.x = matrix_of("x", x),
          .forest = forest_of(forest, x),
          .trees = trees_of(forest, x),
          .dtype = arithmetic_dtype("leaves", l),
          .outputs = o ? outputs : matrix_of("leaves", l).columns,
          .threshold = threshold.const_data_ptr(),
          .sharpness = sharpness.const_data_ptr(),
          .leaves = leaves.const_data_ptr()} {
    check_columns(p.x, p.forest);
    if (!l.numel()) fail("unexpected leaves: ", describe(l));
    check("threshold", t, {p.forest.n_nodes}, l.scalar_type(), x);
    check("sharpness", s, {p.forest.n_nodes}, l.scalar_type(), x);
    if (o) {
      check("tree_output", *o, {p.trees.n_trees}, ScalarType::Int, x);
      if (outputs < 1) fail("tree_output needs at least one output");
      p.tree_output = static_cast<const int32_t*>(tree_output.emplace(dense(*o)).const_data_ptr());
    }
    check("leaves", l, {p.forest.n_nodes + p.trees.n_trees, p.width()}, l.scalar_type(), x);
  }
};

template <bool Backward>
int64_t workspace(const SoftForestParams& p) {
  return cuda::soft_forest_workspace(p, Backward);
}

Tensor soft_forest(const Tensor& x, const ForestTensors& forest, const Tensor& threshold,
                   const Tensor& sharpness, const Tensor& leaves, Optional tree_output,
                   int64_t outputs) {
  SoftForest call(x, forest, threshold, sharpness, leaves, tree_output, outputs);
  Tensor out = allocate(x, {x.size(0), call.p.outputs}, leaves.scalar_type());
  call.p.out = out.mutable_data_ptr();
  if (out.numel()) DEEPTLF_RUN(soft_forest, call.p, x, workspace<false>);
  return out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> soft_forest_backward(
    const Tensor& grad, const Tensor& x, const ForestTensors& forest, const Tensor& threshold,
    const Tensor& sharpness, const Tensor& leaves, bool need_x, Optional tree_output) {
  SoftForest call(x, forest, threshold, sharpness, leaves, tree_output,
                  matrix_of("grad", grad).columns);
  SoftForestParams& p = call.p;
  check("grad", grad, {p.x.rows, p.outputs}, leaves.scalar_type(), x);
  p.grad = matrix_of("grad", grad);
  std::tuple grads{
      need_x ? gradient(grad, {p.x.rows, p.x.columns}, p.out) : gradient(grad, {0}, p.out),
      gradient(grad, {p.forest.n_nodes}, p.grad_threshold),
      gradient(grad, {p.forest.n_nodes}, p.grad_sharpness),
      gradient(grad, {leaves.size(0), p.width()}, p.grad_leaves)};
  if (p.x.rows) DEEPTLF_RUN(soft_forest_backward, p, x, workspace<true>);
  return grads;
}

void add_kernels(torch::stable::detail::StableLibrary& m) {
  m.impl("_soft_forest_fused", TORCH_BOX(&soft_forest));
  m.impl("_soft_forest_fused_backward", TORCH_BOX(&soft_forest_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def(
      "_soft_forest_fused(Tensor x, Tensor[] forest, Tensor threshold, Tensor sharpness, "
      "Tensor leaves, Tensor? tree_output=None, int outputs=0) -> Tensor");
  m.def(
      "_soft_forest_fused_backward(Tensor grad, Tensor x, Tensor[] forest, Tensor threshold, "
      "Tensor sharpness, Tensor leaves, bool need_x, Tensor? tree_output=None) -> (Tensor, Tensor, "
      "Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) { add_kernels(m); }
#if DEEPTLF_CUDA
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CUDA, m) { add_kernels(m); }
#endif

}  // namespace deeptlf
