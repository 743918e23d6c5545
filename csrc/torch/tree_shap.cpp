// The kernel of tree_shap. Its public operator is in deeptlf_kernels/ops/tree_shap.py.
#include "core/tree_shap.h"
#include "torch/devices.h"
#include "torch/forest.h"

namespace deeptlf {
namespace {

using Optional = std::optional<Tensor>;

// [rows, outputs, values], where the values of pairs are one dimension.
Tensor tree_shap(const Tensor& x, const ForestTensors& forest, const Tensor& leaves, Optional cover,
                 Optional background, Optional bias, Optional tree_output, Optional player,
                 bool pairs) {
  TreeShapParams p{
      .x = matrix_of("x", x),
      .forest = forest_of(forest, x),
      .trees = trees_of(forest, x),
      .dtype = arithmetic_dtype("leaves", leaves),
      .outputs = tree_output && bias ? bias->numel() : matrix_of("leaves", leaves).columns,
      .players = x.size(1),
      .pairs = pairs};
  check_columns(p.x, p.forest);
  if (p.outputs < 1 || p.players >= 1 << 30) fail("unexpected leaves or x: ", describe(leaves));
  if (!cover == !background || (pairs && !cover)) fail("unexpected cover or background");
  if (x.is_cuda() && (pairs || background)) fail("pairs and backgrounds have no CUDA kernel");
  if (background) {
    p.background = matrix_of("background", *background);
    check("background", *background, {greater<int64_t>(p.background.rows, 1), p.players},
          background->scalar_type(), x);
  }

  std::vector<Tensor> held;
  auto data = [&](const char* name, const Optional& t, Shape shape,
                  ScalarType type) -> const void* {
    if (!t) return nullptr;
    check(name, *t, shape, type, x);
    return held.emplace_back(dense(*t)).const_data_ptr();
  };
  const ScalarType type = leaves.scalar_type(), index = ScalarType::Int;
  const int64_t n_leaves = int64_t(p.forest.n_nodes) + p.trees.n_trees;
  p.tree_output =
      static_cast<const int32_t*>(data("tree_output", tree_output, {p.trees.n_trees}, index));
  p.player = static_cast<const int32_t*>(data("player", player, {p.players}, index));
  p.leaves = data("leaves", leaves, {n_leaves, p.width()}, type);
  p.cover = data("cover", cover, {n_leaves}, type);
  p.bias = data("bias", bias, {p.outputs}, type);

  Tensor out = allocate(x, {p.x.rows, p.outputs, p.per_output()}, type);
  p.out = out.mutable_data_ptr();
  if (p.x.rows) DEEPTLF_RUN(tree_shap, p, x, cuda::tree_shap_workspace);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deeptlf, m) {
  m.def(
      "_tree_shap_fused(Tensor x, Tensor[] forest, Tensor leaves, Tensor? cover, "
      "Tensor? background, Tensor? bias, Tensor? tree_output, Tensor? player, bool pairs) "
      "-> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CPU, m) { m.impl("_tree_shap_fused", TORCH_BOX(&tree_shap)); }
#if DEEPTLF_CUDA
STABLE_TORCH_LIBRARY_IMPL(deeptlf, CUDA, m) { m.impl("_tree_shap_fused", TORCH_BOX(&tree_shap)); }
#endif

}  // namespace deeptlf
