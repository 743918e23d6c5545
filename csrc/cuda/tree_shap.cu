#include "cuda/tree_shap.cuh"

namespace deeptlf::cuda {
namespace {

// The workspace, in bytes from its start. Past the forest's part it is bounded by the GPU's size,
// or by what one warp needs.
template <class T>
struct ShapPlan {
  int32_t points, shares;
  int64_t rows_per_launch, rule, sums, numbers, path, size;

  explicit ShapPlan(const TreeShapParams& p) {
    const int64_t most_players = lesser<int64_t>(p.trees.max_depth, p.players);
    points = int32_t(round_up(greater<int64_t>(ceil_div(most_players, 2), 1), kShapPoints));
    const int64_t cells = p.outputs * (p.players + 1), levels = p.trees.max_depth + 1ll;
    const int64_t stack = levels * (1 + 2 * kShapPoints);
    shares =
        int32_t(lesser<int64_t>(lesser(p.trees.n_trees, 32), ceil_div(1 << 14, cells + stack)));

    const int64_t per_row = shares * ((cells + stack) * sizeof(T) + levels * sizeof(int32_t));
    const int64_t warps = (int64_t(device_limits().multiprocessors) << 20) / per_row / 32;
    rows_per_launch = 32 * lesser(greater<int64_t>(warps, 1), ceil_div(p.x.rows, 32));
    const int64_t threads = shares * rows_per_launch;
    rule = (2ll * p.forest.n_nodes + p.trees.n_trees) * sizeof(ShapPlace);
    sums = round_up(rule + points * sizeof(QuadraturePoint), 128);
    numbers = sums + cells * threads * sizeof(T);
    path = numbers + stack * threads * sizeof(T);
    size = path + levels * threads * sizeof(int32_t);
  }
};

template <class T>
void explain(const TreeShapParams& p, Stream stream) {
  const ShapPlan<T> plan(p);
  char* workspace = static_cast<char*>(p.workspace);
  ShapPass<T> pass{.places = reinterpret_cast<ShapPlace*>(workspace),
                   .rule = reinterpret_cast<QuadraturePoint*>(workspace + plan.rule),
                   .points = plan.points,
                   .shares = plan.shares,
                   .stride = plan.shares * plan.rows_per_launch,
                   .sums = reinterpret_cast<T*>(workspace + plan.sums),
                   .numbers = reinterpret_cast<T*>(workspace + plan.numbers),
                   .path = reinterpret_cast<int32_t*>(workspace + plan.path)};
  launch(shap_prepare<T>, blocks_for(p.trees.n_trees, 1), kThreads, 0, stream, p, pass);
  for (; pass.first_row < p.x.rows; pass.first_row += pass.rows) {
    pass.rows = lesser(plan.rows_per_launch, p.x.rows - pass.first_row);
    fill_zero(pass.sums, plan.numbers - plan.sums, stream);
    launch(shap_walk<T>, blocks_for(pass.stride, kThreads), kThreads, 0, stream, p, pass);
    const int64_t cells = pass.rows * p.outputs * (p.players + 1);
    launch(shap_sum<T>, blocks_for(cells, kThreads), kThreads, 0, stream, p, pass);
  }
}

}  // namespace

int64_t tree_shap_workspace(const TreeShapParams& p) {
  return p.dtype == Dtype::kFloat64 ? ShapPlan<double>(p).size : ShapPlan<float>(p).size;
}

void tree_shap(const TreeShapParams& p, Stream stream) {
  p.dtype == Dtype::kFloat64 ? explain<double>(p, stream) : explain<float>(p, stream);
}

}  // namespace deeptlf::cuda
