// A block takes a tile of rows, 16 bytes of them to a lane, and stages a line of values for each
// group. Each warp then takes its own trees: it decodes one, and walks it depth first with all
// lanes at the same node, so a tree of any shape needs only a stack as deep as itself. Outputs go
// through in chunks of C, held in registers.
//
// All of this lies in a block's arena, which is shared memory if that is large enough and otherwise
// a part of the workspace. Every sum has one owner, so results repeat bit for bit.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

template <class T>
constexpr int kRowsPerLane = 16 / sizeof(T);

template <class T>
using Rows = Pack<T, kRowsPerLane<T>>;

// Packs in a line. The spare one keeps accesses across lines free of bank conflicts.
constexpr int64_t kLinePacks = 33;

template <class T>
struct alignas(16) Gate {
  T threshold, sharpness;
  int32_t group, set_start, left, right, missing_right, feature;
};

// In packs of 16 bytes: the lines of values, then a part for each warp, which has these offsets.
struct Arena {
  int64_t values, per_warp;
  int64_t stack, path, gates, leaves;  // the warp's sums by row come first

  DEEPTLF_INLINE int64_t size(int warps) const { return values + warps * per_warp; }
};

// One launch. blockIdx.x strides over its tiles of rows, and blockIdx.y shares out the trees.
template <class T>
struct SoftPass {
  Arena arena;
  Rows<T>* arenas;  // unless they are in shared memory
  int64_t first_row, rows, width;
  T* by_row;        // [blockIdx.y, rows, width]: the output, or the gradient of x
  T* by_parameter;  // [blockIdx.x, thresholds and sharpnesses and leaves], zeroed
};

DEEPTLF_INLINE int64_t count_parameters(const SoftForestParams& p) {
  return 2ll * p.forest.n_nodes + (int64_t(p.forest.n_nodes) + p.trees.n_trees) * p.width();
}

// A warp takes this many trees in a row, so that it finds one for each output of a booster.
DEEPTLF_INLINE int64_t trees_in_round(const SoftForestParams& p) {
  return p.tree_output ? p.outputs : 1;
}

// Lane l gets the warp's sum of values[l / (32 / N)]. Each exchange halves what a lane still holds.
template <int N, int Distance = 16, class T>
__device__ T warp_sums(const T* values) {
  if constexpr (Distance == 0) {
    return values[0];
  } else if constexpr (N == 1) {
    const T sum = values[0] + __shfl_xor_sync(~0u, values[0], Distance);
    return warp_sums<1, Distance / 2>(&sum);
  } else {
    const bool upper = threadIdx.x & Distance;
    T kept[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const T first = values[i], second = values[N / 2 + i];
      kept[i] = (upper ? second : first) + __shfl_xor_sync(~0u, upper ? first : second, Distance);
    }
    return warp_sums<N / 2, Distance / 2>(kept);
  }
}

// One warp's work on a tile. Pointers to lines are already offset by the lane.
template <class T, int C, bool Backward>
struct TreeWalker {
  static constexpr int R = kRowsPerLane<T>;

  const SoftForestParams& p;
  int lane;
  const Rows<T>* values;
  Rows<T>*by_row, *stack;
  int32_t* path;
  Gate<T>* gates;
  T *leaves, *by_parameter;
  int64_t first_column;  // of `p.leaves`
  Rows<T> by_output[C];  // the output so far, or its gradient

  __device__ void decode(const TreeSpan& tree) const {
    const ForestView& forest = p.forest;
    __syncwarp();
    for (int32_t i = lane; i < tree.n_nodes; i += 32) {
      const SoftNode node = p.trees.node(forest, tree, i);
      const int32_t group = bounded(forest.slots[node.slot] >> 1, forest.n_groups - 1);
      gates[i] = {within_range(static_cast<const T*>(p.threshold)[tree.first_node + i]),
                  static_cast<const T*>(p.sharpness)[tree.first_node + i],
                  group,
                  node.set_start,
                  node.left,
                  node.right,
                  node.missing_right,
                  Backward ? forest.group(group).feature : 0};
    }
    const T* first = static_cast<const T*>(p.leaves) + tree.first_leaf * p.width() + first_column;
    for (int64_t i = lane; i < (tree.n_nodes + 1ll) * C; i += 32) {
      leaves[i] = first_column + i % C < p.width() ? first[i / C * p.width() + i % C] : 0;
    }
    __syncwarp();
  }

  __device__ Rows<T> open(const Gate<T>& gate) const {
    const Rows<T> value = values[gate.group * kLinePacks];
    Rows<T> right;
    if (gate.set_start >= 0) {
#pragma unroll
      for (int r = 0; r < R; ++r) {
        right.v[r] =
            p.forest.in_set(gate.set_start, bit_cast<Pack<int32_t, 4 / R>>(value.v[r]).v[0]);
      }
      return right;
    }
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const T soft = sigmoid(gate.sharpness * (value.v[r] - gate.threshold));
      right.v[r] = value.v[r] == value.v[r] ? soft : gate.missing_right ? 1 : 0;
    }
    return right;
  }

  // Backward, it returns the leaf's part in the loss: its reach times its values times the
  // gradient.
  __device__ Rows<T> visit_leaf(const TreeSpan& tree, int32_t leaf, const Rows<T>& reach) {
    Rows<T> part{};
    T sums[C] = {};
#pragma unroll
    for (int c = 0; c < C; ++c) {
      const T value = leaves[int64_t(leaf) * C + c];
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if constexpr (Backward) {
          const T weight = reach.v[r] * by_output[c].v[r];
          sums[c] += weight, part.v[r] += weight * value;
        } else {
          by_output[c].v[r] += reach.v[r] * value;
        }
      }
    }
    if constexpr (Backward) {
      const T sum = warp_sums<C>(sums);
      const int64_t column = first_column + lane / (32 / C);
      T* first = by_parameter + 2ll * p.forest.n_nodes + (tree.first_leaf + leaf) * p.width();
      // Only this thread adds here. An atomic addition spares it the wait for a load.
      if (lane % (32 / C) == 0 && column < p.width()) atomicAdd(first + column, sum);
    }
    return part;
  }

  // Given the parts of a node's subtrees in the loss, add up its gradients and return its own part.
  __device__ Rows<T> leave_node(const TreeSpan& tree, int32_t i, const Rows<T> gate_value,
                                const Rows<T> left, Rows<T> right) const {
    const Gate<T> gate = gates[i];
    const Rows<T> value = values[gate.group * kLinePacks];
    Rows<T> by_logit;
    T sums[2] = {};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const T g = gate_value.v[r];
      const bool present = value.v[r] == value.v[r];
      by_logit.v[r] = present ? (1 - g) * right.v[r] - g * left.v[r] : 0;
      sums[0] -= by_logit.v[r];
      if (present) sums[1] += by_logit.v[r] * (value.v[r] - gate.threshold);
      right.v[r] += left.v[r];
    }
    if (gate.set_start >= 0) return right;
    if (p.out) {
      Rows<T> sum = by_row[gate.feature * kLinePacks];
#pragma unroll
      for (int r = 0; r < R; ++r) sum.v[r] += by_logit.v[r] * gate.sharpness;
      by_row[gate.feature * kLinePacks] = sum;
    }
    sums[0] *= gate.sharpness;
    const T sum = warp_sums<2>(sums);
    T* first = by_parameter + (lane / 16 ? p.forest.n_nodes : 0);
    if (lane % 16 == 0) atomicAdd(first + (tree.first_node + i), sum);
    return right;
  }

  // A level of the stack holds what reaches a right child, and `path` holds that child. Backward,
  // `path` holds the parent, negated once the left subtree's part has replaced that reach, and a
  // second line holds the gate. The bounds on depth and on leaves visited matter only if forged.
  __device__ void walk(const TreeSpan& tree) {
    auto line = [&](int32_t depth, int which) -> Rows<T>& {
      return stack[((1ll + Backward) * depth + which) * 32];
    };
    Rows<T> reach;
#pragma unroll
    for (int r = 0; r < R; ++r) reach.v[r] = 1;
    int32_t place = 0, depth = 0;
    for (int32_t visited = 0; visited <= tree.n_nodes; ++visited) {
      for (; place < tree.n_nodes && depth < p.trees.max_depth; ++depth) {
        const Gate<T> gate = gates[place];
        Rows<T> right = open(gate);
        if (Backward) line(depth, 1) = right;
#pragma unroll
        for (int r = 0; r < R; ++r) right.v[r] *= reach.v[r], reach.v[r] -= right.v[r];
        line(depth, 0) = right;
        path[depth * 32ll] = Backward ? place : gate.right;
        place = gate.left;
      }
      Rows<T> part = visit_leaf(tree, bounded(place - tree.n_nodes, tree.n_nodes), reach);
      for (; depth > 0; --depth) {
        place = path[(depth - 1) * 32ll];
        reach = line(depth - 1, 0);
        if (!Backward || place >= 0) break;
        part = leave_node(tree, ~place, line(depth - 1, 1), reach, part);
      }
      if (depth == 0) return;
      if (Backward) {
        path[(depth - 1) * 32ll] = ~place;
        line(depth - 1, 0) = part;
        place = gates[place].right;
      } else {
        --depth;
      }
    }
  }
};

// Here a lane is a group: groups come in order of feature, so the reads coalesce. A categorical
// group's line holds bins.
template <class T>
__device__ void stage_values(const SoftForestParams& p, int64_t row, Rows<T>* values) {
  constexpr int R = kRowsPerLane<T>;
  for (int32_t g = threadIdx.x % 32; g < p.forest.n_groups; g += 32) {
    const Group group = p.forest.group(g);
#pragma unroll 1
    for (int pack = threadIdx.x / 32; pack < 32; pack += blockDim.x / 32) {
      Rows<T> value;
      int32_t bins[R];
      if (group.categorical()) find_bins<R>(p.forest, group, p.x, row + pack * R, bins);
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const int64_t at = lesser(row + pack * R + r, p.x.rows - 1);
        value.v[r] = group.categorical() ? bit_cast<T>(Pack<int32_t, 4 / R>{bins[r]})
                                         : soft_value<T>(p.forest, group, p.x, at);
      }
      values[g * kLinePacks + pack] = value;
    }
  }
}

// Adds up the warps' first `lines` lines, and writes them as columns of the tile's rows.
template <class T>
__device__ void merge_warps(const SoftPass<T>& pass, const Rows<T>* parts, int64_t lines,
                            int64_t row, int64_t first_column) {
  constexpr int R = kRowsPerLane<T>;
  const int warps = blockDim.x / 32;
  T* out = pass.by_row + (blockIdx.y * pass.rows + row) * pass.width + first_column;
  __syncthreads();
  for (int64_t line = threadIdx.x % 32; line < lines; line += 32) {
#pragma unroll 1
    for (int pack = threadIdx.x / 32; pack < 32; pack += warps) {
      Rows<T> sum{};
#pragma unroll 1
      for (int warp = 0; warp < warps; ++warp) {
        const Rows<T> part = parts[warp * pass.arena.per_warp + line * kLinePacks + pack];
#pragma unroll
        for (int r = 0; r < R; ++r) sum.v[r] += part.v[r];
      }
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (row + pack * R + r < pass.rows) out[(pack * R + r) * pass.width + line] = sum.v[r];
      }
    }
  }
  __syncthreads();
}

template <class T, int C, bool Backward, bool Shared>
__global__ void __launch_bounds__(kThreads, 2 - (kTuring && Backward && !Shared))
    soft_forest_tiles(const SoftForestParams p, const SoftPass<T> pass) {
  constexpr int R = kRowsPerLane<T>;
  const Arena& arena = pass.arena;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  Rows<T>* values = Shared
                        ? reinterpret_cast<Rows<T>*>(shared_memory())
                        : pass.arenas + (blockIdx.y * gridDim.x + blockIdx.x) * arena.size(warps);
  Rows<T>*parts = values + arena.values, *own = parts + warp * arena.per_warp;
  TreeWalker<T, C, Backward> walker{
      .p = p,
      .lane = lane,
      .values = values + lane,
      .by_row = own + lane,
      .stack = own + arena.stack + lane,
      .path = reinterpret_cast<int32_t*>(own + arena.path) + lane,
      .gates = reinterpret_cast<Gate<T>*>(own + arena.gates),
      .leaves = reinterpret_cast<T*>(own + arena.leaves),
      .by_parameter = Backward ? pass.by_parameter + blockIdx.x * count_parameters(p) : nullptr};

  for (int64_t row = blockIdx.x * 32ll * R; row < pass.rows; row += gridDim.x * 32ll * R) {
    stage_values(p, pass.first_row + row, values);
    for (int64_t i = 0; Backward && i < pass.width; ++i) walker.by_row[i * kLinePacks] = {};
    __syncthreads();
    for (int64_t first = 0; first < p.outputs; first += C) {
      walker.first_column = p.tree_output ? 0 : first;
#pragma unroll
      for (int i = 0; i < C * R; ++i) {
        const int64_t at = row + lane * R + i % R, output = first + i / R;
        const bool given = Backward && at < pass.rows && output < p.outputs;
        walker.by_output[i / R].v[i % R] = given ? *p.grad.at<T>(pass.first_row + at, output) : 0;
      }
      const int64_t round = C == 1 ? trees_in_round(p) : 1, n_trees = p.trees.n_trees;
      for (int64_t r = blockIdx.y * warps + warp; r * round < n_trees; r += gridDim.y * warps) {
        for (int32_t t = r * round; t < lesser((r + 1) * round, n_trees); ++t) {
          if (C == 1 && p.first_output(t) != first) continue;
          const TreeSpan tree = p.trees.tree(p.forest, t);
          walker.decode(tree);
          walker.walk(tree);
        }
      }
      if constexpr (!Backward) {
#pragma unroll
        for (int c = 0; c < C; ++c) walker.by_row[c * kLinePacks] = walker.by_output[c];
        merge_warps(pass, parts, lesser<int64_t>(C, p.outputs - first), row, first);
      }
    }
    if (Backward) merge_warps(pass, parts, pass.width, row, 0);
  }
}

// Adds up `shares` arrays of `size`. The first two runs of `run` sums, if any, go elsewhere.
template <class T>
__global__ void __launch_bounds__(kThreads)
    soft_forest_sum(const T* parts, int64_t shares, int64_t size, int64_t run, T* first, T* second,
                    T* rest) {
  for (int64_t i = first_item(); i < size; i += item_step()) {
    T sum = 0;
#pragma unroll 8
    for (int64_t share = 0; share < shares; ++share) sum += parts[share * size + i];
    (i < run ? first[i] : i < 2 * run ? second[i - run] : rest[i - 2 * run]) = sum;
  }
}

}  // namespace deeptlf::cuda
