#include <bit>

#include "cuda/hard_forest.cuh"

namespace deeptlf::cuda {
namespace {

// A few rows do not repay packing a huge forest. The constants are estimates, not fitted on a GPU.
bool packing_pays(const HardForestParams& p) {
  const double levels = double(p.x.rows) * p.trees.n_trees * p.trees.max_depth;
  return p.forest.n_nodes && p.forest.n_nodes < (1 << 20) + 8 * levels;
}

template <class Use>
Routing plan(const HardForestParams& p) {
  const Limits limits = device_limits();
  int64_t slots = packing_pays(p) ? int64_t(p.forest.n_slots) + spare_slots(p) : 0;
  auto shift = [&](int tile) { return int(std::bit_width(uint64_t(4 * slots * tile) | 4)); };
  auto fits = [&](int tile, int64_t bytes) {
    const bool in_a_word = 2ll * p.trees.max_nodes < (1ll << 32) >> shift(tile);
    return RouteMemory<Use>(p, tile, slots).size <= bytes && (!slots || in_a_word);
  };
  if (!fits(1, limits.shared_bytes)) slots = 0;

  // Tall tiles reuse the edges while they are in the L1 cache. But each multiprocessor should get
  // two tiles, and have room for several.
  const int64_t share = greater(limits.shared_bytes / 5, lesser(limits.shared_bytes, 32 << 10));
  int tile = Use::kTallest;
  while (tile > 1 &&
         (ceil_div(p.x.rows, tile) < 2 * limits.multiprocessors || !fits(tile, share))) {
    tile /= 2;
  }
  if (!slots) return {.tile = tile};
  Root* roots = static_cast<Root*>(p.workspace);
  return {tile, int32_t(slots), shift(tile), roots,
          reinterpret_cast<Edge*>(roots + p.trees.n_trees)};
}

template <class Use>
void route(const HardForestParams& p, Stream stream) {
  const Routing routing = plan<Use>(p);
  if (routing.slots) {
    const int64_t items = greater<int64_t>(2ll * p.forest.n_nodes, p.trees.n_trees);
    launch(pack_edges, blocks_for(items, kThreads), kThreads, 0, stream, p, routing);
  }
  launch(route_rows<Use>, blocks_for(p.x.rows, routing.tile), kThreads,
         RouteMemory<Use>(p, routing.tile, routing.slots).size, stream, p, routing);
}

template <class T>
void forward(const HardForestParams& p, Stream stream) {
  const bool sums_fit = RouteMemory<AddValues<T>>(p, 1, 0).size <= device_limits().shared_bytes;
  (p.width() == 1 && sums_fit ? route<AddValues<T>> : route<AddLeaves<T>>)(p, stream);
}

template <class T>
void backward(const HardForestParams& p, Stream stream) {
  fill_zero(p.out, p.n_leaves() * p.width() * sizeof(T), stream);
  route<AddGradients<T>>(p, stream);
}

}  // namespace

int64_t hard_forest_workspace(const HardForestParams& p) {
  return packing_pays(p) * (p.trees.n_trees * sizeof(Root) + 2ll * p.forest.n_nodes * sizeof(Edge));
}

void leaf_index(const HardForestParams& p, Stream stream) { route<WritePlaces>(p, stream); }

void hard_forest(const HardForestParams& p, Stream stream) {
  (p.dtype == Dtype::kFloat32 ? forward<float> : forward<double>)(p, stream);
}

void hard_forest_backward(const HardForestParams& p, Stream stream) {
  (p.dtype == Dtype::kFloat32 ? backward<float> : backward<double>)(p, stream);
}

}  // namespace deeptlf::cuda
