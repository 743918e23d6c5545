// A block takes a tile of up to 32 rows, and the trees in rounds. Each thread walks (tree, row)
// pairs and leaves the leaf's number in shared memory, so that even one row occupies a whole block.
// The round's leaves are then added in the order of the trees, as on a CPU, which makes the sums
// the same to the bit. The rows' keys are staged in shared memory if they fit, and else computed
// when needed.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

constexpr int kRouteRows = 32, kRoutePairs = 2048, kRouteStride = kRouteRows + 1;

constexpr int64_t route_shared_bytes(int64_t staged_slots) {
  return (kRoutePairs + staged_slots * kRouteStride) * sizeof(int32_t);
}

struct Round {
  int64_t first_row;
  int32_t rows, first_tree, trees;
  const int32_t* leaves;  // [tree][row]
};

__device__ inline int32_t key_in(const ForestView& forest, int32_t index, const Matrix& x,
                                 int64_t row) {
  const int32_t slot = forest.slots[index];
  int32_t key;
  fill_slot<1>(forest, slot, forest.group(slot >> 1), x, row, &key);
  return key;
}

// `keys` are the row's staged keys, or null.
__device__ inline int32_t walk(const HardForestParams& p, int32_t tree, int64_t row,
                               const int32_t* keys) {
  const ForestView& forest = p.forest;
  int32_t link = p.trees.tree(forest, tree).root();
  // The count of levels matters only to a forged forest, which may have a cycle.
  for (int32_t level = 0; link >= 0 && level < p.trees.max_depth; ++level) {
    const int32_t node = bounded(link, forest.n_nodes - 1), test = forest.tests[node];
    const bool listed = test < 0 && forest.n_set_words, moved = p.moved(node);
    const int32_t slot = bounded(listed ? ~test : test, forest.n_slots - 1);
    const int32_t limit = moved ? key_of(p.threshold[node]) - 1 : forest.limits(p.x)[node];
    int32_t key;
    if (keys && !(moved && forest.wide(p.x))) {
      key = keys[slot * kRouteStride];
    } else {
      ForestView view = forest;
      view.keeps_float64 &= !moved;
      key = key_in(view, slot, p.x, row);
    }
    link = p.trees.links[2ll * node + (listed ? forest.in_set(limit, key) : key > limit)];
  }
  return bounded(~link, p.n_leaves() - 1);
}

template <class Use>
__global__ void __launch_bounds__(kThreads, 4)
    route_rows(const HardForestParams p, const bool staged) {
  int32_t *leaves = shared_memory(), *keys = leaves + kRoutePairs;
  for (int64_t first = int64_t(blockIdx.x) * kRouteRows; first < p.x.rows;
       first += int64_t(gridDim.x) * kRouteRows) {
    const int rows = int(lesser<int64_t>(kRouteRows, p.x.rows - first)), slots = p.forest.n_slots;
    // Neighbouring threads take neighbouring slots, which come in order of feature.
    for (int i = threadIdx.x; staged && i < rows * slots; i += kThreads) {
      keys[i % slots * kRouteStride + i / slots] =
          key_in(p.forest, i % slots, p.x, first + i / slots);
    }
    for (int32_t tree = 0; tree < p.trees.n_trees; tree += kRoutePairs / rows) {
      const int trees = lesser(kRoutePairs / rows, p.trees.n_trees - tree);
      __syncthreads();
      for (int i = threadIdx.x; i < trees * rows; i += kThreads) {
        leaves[i] = walk(p, tree + i / rows, first + i % rows, staged ? keys + i % rows : nullptr);
      }
      __syncthreads();
      Use::use(p, {first, rows, tree, trees, leaves});
    }
  }
}

struct WritePlaces {
  static __device__ void use(const HardForestParams& p, const Round& round) {
    for (int i = threadIdx.x; i < round.trees * round.rows; i += kThreads) {
      const int r = i / round.trees, t = i % round.trees, tree = round.first_tree + t;
      static_cast<int32_t*>(p.out)[(round.first_row + r) * p.trees.n_trees + tree] =
          round.leaves[t * round.rows + r] - p.trees.tree(p.forest, tree).first_leaf;
    }
  }
};

// A thread owns one output of one row, in every round.
template <class T>
struct AddLeaves {
  static __device__ void use(const HardForestParams& p, const Round& round) {
    const T *leaves = static_cast<const T*>(p.leaves), *bias = static_cast<const T*>(p.bias);
    T* out = static_cast<T*>(p.out) + round.first_row * p.outputs;
    for (int64_t i = threadIdx.x; i < round.rows * p.outputs; i += kThreads) {
      const int64_t r = i / p.outputs, output = i % p.outputs;
      T sum = round.first_tree ? out[i] : bias ? bias[output] : 0;
      for (int t = 0; t < round.trees; ++t) {
        const int64_t column = output - p.first_output(round.first_tree + t);
        if (column < 0 || column >= p.width()) continue;
        sum += leaves[round.leaves[t * round.rows + r] * p.width() + column];
      }
      out[i] = sum;
    }
  }
};

template <class T>
struct AddGradients {
  static __device__ void use(const HardForestParams& p, const Round& round) {
    const T* grad = static_cast<const T*>(p.grad) + round.first_row * p.outputs;
    const int64_t width = p.width();
    for (int64_t i = threadIdx.x; i < round.trees * round.rows * width; i += kThreads) {
      const int pair = int(i / width), r = pair % round.rows, t = pair / round.rows;
      atomicAdd(static_cast<T*>(p.out) + round.leaves[pair] * width + i % width,
                grad[r * p.outputs + p.first_output(round.first_tree + t) + i % width]);
    }
  }
};

}  // namespace deeptlf::cuda
