// A block takes a tile of rows, and the trees in rounds. A thread keeps to one row and walks a
// share of the round's trees, so the shorter the tile, the more trees are walked at once: few rows
// make short tiles, and still fill the GPU. What the walks find is left in shared memory, and a
// *use* then adds it up in the order of the trees, as on a CPU, which makes the sums the same to
// the bit.
#pragma once

#include "cuda/walks.cuh"

namespace deeptlf::cuda {

// The (tree, row) pairs in a round.
constexpr int kRoundPairs = 2 * kAbreast * kThreads;

// Shared memory holds the keys, what a round has found, and the use's sums. These are in bytes.
template <class Use>
struct RouteMemory {
  int64_t found, sums, size;

  DEEPTLF_INLINE RouteMemory(const HardForestParams& p, int tile, int64_t slots)
      : found(round_up(slots * tile, 2) * sizeof(int32_t)),
        sums(found + kRoundPairs / tile * (tile | 1) * sizeof(typename Use::Found)),
        size(sums + Use::kKeepsSums * p.outputs * tile * sizeof(typename Use::Found)) {}
};

template <class Found>
struct Round {
  int64_t first_row;
  int32_t tile, rows, first_tree, trees;
  Found *found, *sums;

  // An odd stride, so that neither neighbouring rows nor neighbouring trees share a bank.
  __device__ Found& at(int tree, int row) const { return found[tree * (tile | 1) + row]; }
};

template <class Use>
__device__ void walk_round(const HardForestParams& p, const Routing& routing, const int32_t* keys,
                           const Round<typename Use::Found>& round, int row, int first, int step) {
  if (!routing.slots) {
    for (int t = first; t < round.trees; t += step) {
      round.at(t, row) =
          Use::found(p, walk_directly(p, round.first_tree + t, round.first_row + row));
    }
    return;
  }
  for (int t = first; t < round.trees; t += kAbreast * step) {
    Root at[kAbreast] = {};
#pragma unroll
    for (int j = 0; j < kAbreast; ++j) {
      if (t + j * step < round.trees) at[j] = routing.roots[round.first_tree + t + j * step];
    }
    p.forest.n_set_words ? walk_packed<true>(p.forest, routing, keys, row, at)
                         : walk_packed<false>(p.forest, routing, keys, row, at);
#pragma unroll
    for (int j = 0; j < kAbreast; ++j)
      round.at(t + j * step, row) = Use::found(p, at[j].edge.limit);
  }
}

template <class Use>
__global__ void __launch_bounds__(kThreads, kTuring ? 3 : 4)
    route_rows(const HardForestParams p, const Routing routing) {
  using Found = typename Use::Found;
  int32_t* keys = shared_memory();
  const int tile = routing.tile, row = threadIdx.x % tile, lane = threadIdx.x / tile;
  const int lanes = kThreads / tile, most_trees = kRoundPairs / tile;
  const RouteMemory<Use> memory(p, tile, routing.slots);
  Round<Found> round{.first_row = int64_t(blockIdx.x) * tile,
                     .tile = tile,
                     .found = reinterpret_cast<Found*>(keys + memory.found / sizeof(int32_t)),
                     .sums = reinterpret_cast<Found*>(keys + memory.sums / sizeof(int32_t))};
  for (; round.first_row < p.x.rows; round.first_row += int64_t(gridDim.x) * tile) {
    round.rows = int(lesser<int64_t>(tile, p.x.rows - round.first_row));
    stage_keys(p, routing, round.first_row, round.rows, keys);
    for (round.first_tree = 0; round.first_tree < p.trees.n_trees; round.first_tree += most_trees) {
      round.trees = lesser(most_trees, p.trees.n_trees - round.first_tree);
      __syncthreads();
      if (row < round.rows) walk_round<Use>(p, routing, keys, round, row, lane, lanes);
      __syncthreads();
      Use::use(p, round, row, lane, lanes);
    }
  }
}

// For the uses of a leaf's number. They go to global memory in each round, so rounds must be long.
struct FindLeaves {
  using Found = int32_t;
  static constexpr int kTallest = 64;
  static constexpr bool kKeepsSums = false;

  static __device__ int32_t found(const HardForestParams&, int32_t leaf) { return leaf; }
};

// A warp writes a row's places in 32 trees at once.
struct WritePlaces : FindLeaves {
  static __device__ void use(const HardForestParams& p, const Round<int32_t>& round, int, int,
                             int) {
    int32_t* out = static_cast<int32_t*>(p.out) + round.first_row * p.trees.n_trees;
    const int down = lesser(round.tile, kWarps), across = kThreads / down;
    for (int t = threadIdx.x % across; t < round.trees; t += across) {
      const int32_t tree = round.first_tree + t, first = p.trees.tree(p.forest, tree).first_leaf;
      for (int r = threadIdx.x / across; r < round.rows; r += down) {
        out[int64_t(r) * p.trees.n_trees + tree] = round.at(t, r) - first;
      }
    }
  }
};

// A leaf is one value. The walks fetch it, so the additions, which must go in turn, wait for shared
// memory alone. A row's threads share out its sums, which are [output][row].
template <class T>
struct AddValues {
  using Found = T;
  static constexpr int kTallest = 128;
  static constexpr bool kKeepsSums = true;

  static __device__ T found(const HardForestParams& p, int32_t leaf) {
    return static_cast<const T*>(p.leaves)[leaf];
  }

  static __device__ void use(const HardForestParams& p, const Round<T>& round, int row, int lane,
                             int lanes) {
    const int outputs = int(p.outputs);
    if (row >= round.rows || lane >= outputs) return;
    T* sums = round.sums + row;
    for (int o = lane; !round.first_tree && o < outputs; o += lanes) {
      sums[o * round.tile] = p.bias ? static_cast<const T*>(p.bias)[o] : 0;
    }
    if (outputs == 1) {
      T sum = *sums;
      for (int t = 0; t < round.trees; ++t) sum += round.at(t, row);
      *sums = sum;
    } else {
      for (int t = 0; t < round.trees; ++t) {
        const int o = int(p.first_output(round.first_tree + t));
        if ((o & (lanes - 1)) == lane) sums[o * round.tile] += round.at(t, row);
      }
    }
    if (round.first_tree + round.trees < p.trees.n_trees) return;
    T* out = static_cast<T*>(p.out) + (round.first_row + row) * outputs;
    for (int o = lane; o < outputs; o += lanes) out[o] = sums[o * round.tile];
  }
};

// Leaves of any width. A thread owns one output of one row, in every round.
template <class T>
struct AddLeaves : FindLeaves {
  static __device__ void use(const HardForestParams& p, const Round<int32_t>& round, int, int,
                             int) {
    const T *leaves = static_cast<const T*>(p.leaves), *bias = static_cast<const T*>(p.bias);
    T* out = static_cast<T*>(p.out) + round.first_row * p.outputs;
    for (int64_t i = threadIdx.x; i < round.rows * p.outputs; i += kThreads) {
      const int64_t r = i / p.outputs, output = i % p.outputs;
      T sum = round.first_tree ? out[i] : bias ? bias[output] : 0;
      for (int t = 0; t < round.trees; ++t) {
        const int64_t column = output - p.first_output(round.first_tree + t);
        if (column < 0 || column >= p.width()) continue;
        sum += leaves[round.at(t, int(r)) * p.width() + column];
      }
      out[i] = sum;
    }
  }
};

// A warp's lanes take different trees or columns, so that their additions do not collide.
template <class T>
struct AddGradients : FindLeaves {
  static __device__ void use(const HardForestParams& p, const Round<int32_t>& round, int, int,
                             int) {
    const T* grad = static_cast<const T*>(p.grad) + round.first_row * p.outputs;
    const int64_t width = p.width();
    const int across = int(lesser<int64_t>(width, 32)), pairs_at_once = kThreads / across;
    if (threadIdx.x >= pairs_at_once * across) return;
    for (int pair = threadIdx.x / across; pair < round.trees * round.rows; pair += pairs_at_once) {
      const int r = pair / round.trees, t = pair % round.trees;
      const T* from = grad + r * p.outputs + p.first_output(round.first_tree + t);
      T* to = static_cast<T*>(p.out) + round.at(t, r) * width;
      for (int64_t c = threadIdx.x % across; c < width; c += across) atomicAdd(to + c, from[c]);
    }
  }
};

}  // namespace deeptlf::cuda
