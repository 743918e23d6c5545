#include "cuda/soft_forest.cuh"

namespace deeptlf::cuda {
namespace {

constexpr int kOutputChunk = 8;

// The fewest shares that take `items` in no more steps than `most` shares would.
int64_t even_shares(int64_t items, int64_t most) {
  return ceil_div(items, ceil_div(items, greater<int64_t>(most, 1)));
}

template <class T>
struct Plan {
  static constexpr int64_t kTile = 32 * kRowsPerLane<T>;
  Arena arena;
  bool shared;
  int warps;
  int64_t width, row_shares, tree_shares, rows_per_launch;
  // The workspace, in packs: the arenas, then the parts of the sums by parameter and by row.
  int64_t by_parameter, by_row, size;

  Plan(const SoftForestParams& p, bool backward) {
    const Limits limits = device_limits();
    const int64_t chunk = p.width() == 1 ? 1 : kOutputChunk, depth = p.trees.max_depth;
    width = !backward ? p.outputs : p.out ? p.x.columns : 0;
    arena.values = p.forest.n_groups * kLinePacks;
    arena.stack = (backward ? width : chunk) * kLinePacks;
    arena.path = arena.stack + (1 + backward) * depth * 32;
    arena.gates = arena.path + packs<int32_t>(depth * 32);
    arena.leaves = arena.gates + packs<Gate<T>>(p.trees.max_nodes);
    arena.per_warp = arena.leaves + packs<T>((p.trees.max_nodes + 1) * chunk);

    // Budgets in packs. Partial sums should stay in the L2 cache; arenas need only be bounded.
    const int64_t sums_budget = limits.multiprocessors * 8192ll, arenas_budget = 16 * sums_budget;
    auto warps_within = [&](int64_t room) { return (room - arena.values) / arena.per_warp; };
    const int64_t rounds = ceil_div(p.trees.n_trees, trees_in_round(p));
    const int64_t wanted = lesser<int64_t>(rounds, kWarps);
    shared = 2 * warps_within(limits.shared_bytes / 16) >= wanted;
    const int64_t room = shared ? limits.shared_bytes / 16 : arenas_budget;
    warps = int(greater<int64_t>(lesser(wanted, warps_within(room)), 1));

    const int64_t full = 8 * limits.multiprocessors, tiles = ceil_div(p.x.rows, kTile);
    const int64_t blocks = shared ? 1 << 20 : lesser(full, arenas_budget / arena.size(warps));
    const int64_t parameters = backward ? count_parameters(p) : 0;
    row_shares =
        even_shares(tiles, backward ? lesser(blocks, sums_budget / packs<T>(parameters)) : blocks);
    tree_shares = even_shares(ceil_div(rounds, warps),
                              lesser(ceil_div(full, row_shares), blocks / row_shares));

    // Blocks that share a tile each write a part of its sums, so rows then go in batches.
    const int64_t per_row = tree_shares > 1 ? tree_shares * width : 0, step = row_shares * kTile;
    const int64_t steps = per_row ? sums_budget / packs<T>(step * per_row) : tiles;
    rows_per_launch = lesser(greater<int64_t>(steps, 1) * step, p.x.rows);
    by_parameter = shared ? 0 : row_shares * tree_shares * arena.size(warps);
    by_row = by_parameter + packs<T>(row_shares * parameters);
    size = by_row + packs<T>(rows_per_launch * per_row);
  }

  template <class Item>
  static int64_t packs(int64_t count) {
    return ceil_div(count * sizeof(Item), 16);
  }
};

template <class T, int C, bool Backward>
auto kernel_for(bool shared) {
  return shared ? soft_forest_tiles<T, C, Backward, true>
                : soft_forest_tiles<T, C, Backward, false>;
}

template <class T, bool Backward>
void run(const SoftForestParams& p, Stream stream) {
  const Plan<T> plan(p, Backward);
  const auto kernel = p.width() == 1 ? kernel_for<T, 1, Backward>(plan.shared)
                                     : kernel_for<T, kOutputChunk, Backward>(plan.shared);
  auto sum = [&](const T* parts, int64_t shares, int64_t size, int64_t run, void* rest) {
    launch(soft_forest_sum<T>, blocks_for(size, kThreads), kThreads, 0, stream, parts, shares, size,
           run, static_cast<T*>(p.grad_threshold), static_cast<T*>(p.grad_sharpness),
           static_cast<T*>(rest));
  };
  Rows<T>* workspace = static_cast<Rows<T>*>(p.workspace);
  SoftPass<T> pass{.arena = plan.arena,
                   .arenas = workspace,
                   .width = plan.width,
                   .by_parameter = reinterpret_cast<T*>(workspace + plan.by_parameter)};
  if (Backward) fill_zero(pass.by_parameter, 16 * (plan.by_row - plan.by_parameter), stream);

  const bool in_parts = plan.size > plan.by_row;
  for (; pass.first_row < p.x.rows; pass.first_row += pass.rows) {
    T* out = static_cast<T*>(p.out) + pass.first_row * plan.width;
    pass.rows = lesser(plan.rows_per_launch, p.x.rows - pass.first_row);
    pass.by_row = in_parts ? reinterpret_cast<T*>(workspace + plan.by_row) : out;
    launch(kernel, dim3(plan.row_shares, plan.tree_shares), 32 * plan.warps,
           plan.shared ? 16 * plan.arena.size(plan.warps) : 0, stream, p, pass);
    if (in_parts) sum(pass.by_row, plan.tree_shares, pass.rows * plan.width, 0, out);
  }
  if (Backward) {
    sum(pass.by_parameter, plan.row_shares, count_parameters(p), p.forest.n_nodes, p.grad_leaves);
  }
}

}  // namespace

int64_t soft_forest_workspace(const SoftForestParams& p, bool backward) {
  return 16 * (p.dtype == Dtype::kFloat64 ? Plan<double>(p, backward).size
                                          : Plan<float>(p, backward).size);
}

void soft_forest(const SoftForestParams& p, Stream stream) {
  p.dtype == Dtype::kFloat64 ? run<double, false>(p, stream) : run<float, false>(p, stream);
}

void soft_forest_backward(const SoftForestParams& p, Stream stream) {
  p.dtype == Dtype::kFloat64 ? run<double, true>(p, stream) : run<float, true>(p, stream);
}

}  // namespace deeptlf::cuda
