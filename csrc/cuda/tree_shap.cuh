// Shapley values by cover. A first kernel finds what each edge keeps of its node's cover, and where
// its player was last met. In the second a thread takes one row through one share of the trees,
// depth first, with a warp's lanes at the same node, so only their routes differ. Its stack and its
// sums lie in the workspace, with neighbouring threads side by side. A last kernel adds the shares
// in order. They do not depend on the rows, so a row's result is the same in any batch.
#pragma once

#include "core/tree_shap.h"
#include "cuda/common.cuh"

namespace deeptlf::cuda {

constexpr int kShapPoints = 3;  // of the quadrature, in one walk

// A tree's nodes and then its leaves, from first_node + first_leaf on.
struct ShapPlace {
  double cover;
  double share, reach;  // of its parent's cover, and of the root's
  int32_t parent;
  int32_t earlier;  // the level that the last edge of a node's player leads to, or 0
};

template <class T>
struct ShapPass {
  ShapPlace* places;
  QuadraturePoint* rule;
  int32_t points, shares;
  int64_t first_row, rows;
  int64_t stride;  // the threads: `shares` runs of whole warps
  T* sums;         // [cell][thread]
  T* numbers;      // [level][z, the products and the sums][thread]
  int32_t* path;   // [level][thread]: twice the place, plus o
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    shap_prepare(const TreeShapParams p, const ShapPass<T> pass) {
  for (int64_t i = first_item(); i < pass.points; i += item_step()) {
    pass.rule[i] = quadrature_point(int32_t(i), pass.points);
  }
  for (int32_t index = blockIdx.x; index < p.trees.n_trees; index += gridDim.x) {
    const TreeSpan tree = p.trees.tree(p.forest, index);
    ShapPlace* places = pass.places + tree.first_node + tree.first_leaf;
    for (int32_t i = threadIdx.x; i <= tree.n_nodes; i += kThreads) {
      const double cover = static_cast<const T*>(p.cover)[tree.first_leaf + i];
      places[tree.n_nodes + i].cover = greater(0.0, cover);
    }
    __syncthreads();
    for (int32_t i = threadIdx.x ? 0 : tree.n_nodes; i--;) {
      const SoftNode node = p.trees.node(p.forest, tree, i);
      places[i].cover = places[node.left].cover + places[node.right].cover;
      places[node.left].parent = places[node.right].parent = i;
    }
    __syncthreads();
    auto player_at = [&](int32_t i) { return p.player_of(p.trees.node(p.forest, tree, i).slot); };
    for (int32_t i = threadIdx.x; i <= 2 * tree.n_nodes; i += kThreads) {
      const int32_t player = i < tree.n_nodes ? player_at(i) : -1;
      int32_t level = 0, above_earlier = -1;
      double reach = 1, share = 1;
      for (int32_t at = i; at; ++level) {
        const int32_t parent = bounded(places[at].parent, lesser(at, tree.n_nodes) - 1);
        reach *= cover_share(places[at].cover, places[parent].cover);
        if (!level) share = reach;
        if (above_earlier < 0 && player_at(parent) == player) above_earlier = level;
        at = parent;
      }
      places[i].share = share, places[i].reach = reach;
      places[i].earlier = above_earlier < 0 ? 0 : level - above_earlier;
    }
  }
}

template <class T>
class ShapWalk {
  static constexpr int Q = kShapPoints;

 public:
  __device__ ShapWalk(const TreeShapParams& p, const ShapPass<T>& pass, int64_t thread, int64_t row)
      : p_(p), pass_(pass), thread_(thread), row_(row) {}

  __device__ void run(int32_t index, int64_t column, int32_t first_point) {
    const TreeSpan tree = p_.trees.tree(p_.forest, index);
    const ShapPlace* places = pass_.places + tree.first_node + tree.first_leaf;
    const int64_t first_cell = (p_.first_output(index) + column) * (p_.players + 1);
    T t[Q], carried[Q];  // a product on the way down, and a sum on the way up
    for (int q = 0; q < Q; ++q) {
      const QuadraturePoint point = pass_.rule[first_point + q];
      t[q] = T(point.t), carried[q] = T(point.weight) / (1 - t[q]);
    }
    number(0, 0) = 1, path(0) = 1;

    // The count of moves matters only to a forged forest, whose nodes may share children.
    int32_t level = 0;
    bool entering = true;
    for (int64_t moves = 0; moves <= 5ll * tree.n_nodes; ++moves) {
      const int32_t place = path(level) >> 1;
      if (entering && (place >= tree.n_nodes || level == p_.trees.max_depth)) {
        const int64_t leaf = tree.first_leaf + greater(place - tree.n_nodes, 0);
        const T value = static_cast<const T*>(p_.leaves)[leaf * p_.width() + column];
        for (int q = 0; q < Q; ++q) carried[q] *= value;
        if (!first_point) sum(first_cell + p_.players) += T(places[place].reach) * value;
        entering = false;
        if (!level--) return;
        continue;
      }
      const SoftNode node = p_.trees.node(p_.forest, tree, place);
      const int32_t earlier = bounded(places[place].earlier, level);
      const bool was_on = path(earlier) & 1;
      const T old_z = number(earlier, 0);
      if (entering) {
        for (int q = 0; q < Q; ++q) number(level, 1 + q) = carried[q];
      } else {
        const int32_t below = path(level + 1);
        const T z = number(level + 1, 0);
        T credit = 0;
        for (int q = 0; q < Q; ++q) {
          credit += carried[q] * (T(below & 1) / on_path(z, t[q]) - 1 / on_path(old_z, t[q]));
        }
        if (was_on) sum(first_cell + p_.player_of(node.slot)) += credit;
        if (below >> 1 == node.right) {
          for (int q = 0; q < Q; ++q) carried[q] += number(level, 1 + Q + q);
          if (!level--) return;
          continue;
        }
        for (int q = 0; q < Q; ++q) {
          number(level, 1 + Q + q) = carried[q], carried[q] = number(level, 1 + q);
        }
      }
      const int32_t child = entering ? node.left : node.right;
      const bool on = was_on && goes_right(tree.first_node + place, node) != entering;
      const T share = T(places[child].share), z = old_z * share;
      for (int q = 0; q < Q; ++q) {
        carried[q] *= was_on ? (z * (1 - t[q]) + T(on) * t[q]) / on_path(old_z, t[q]) : share;
      }
      ++level, entering = true;
      number(level, 0) = z, path(level) = 2 * child + on;
    }
  }

 private:
  static __device__ T on_path(T z, T t) { return z * (1 - t) + t; }

  __device__ bool goes_right(int32_t index, const SoftNode& node) const {
    const int32_t slot = p_.forest.slots[node.slot];
    int32_t key;
    fill_slot<1>(p_.forest, slot, p_.forest.group(slot >> 1), p_.x, row_, &key);
    return node.set_start < 0 ? key > p_.forest.limits(p_.x)[index]
                              : p_.forest.in_set(node.set_start, key);
  }

  __device__ T& sum(int64_t cell) const { return pass_.sums[cell * pass_.stride + thread_]; }
  __device__ int32_t& path(int64_t level) const {
    return pass_.path[level * pass_.stride + thread_];
  }
  __device__ T& number(int64_t level, int i) const {
    return pass_.numbers[(level * (1 + 2 * Q) + i) * pass_.stride + thread_];
  }

  const TreeShapParams& p_;
  const ShapPass<T>& pass_;
  const int64_t thread_, row_;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    shap_walk(const TreeShapParams p, const ShapPass<T> pass) {
  const int64_t run = pass.stride / pass.shares;
  for (int64_t thread = first_item(); thread < pass.stride; thread += item_step()) {
    if (thread % run >= pass.rows) continue;
    ShapWalk<T> walk(p, pass, thread, pass.first_row + thread % run);
    for (int32_t tree = int32_t(thread / run); tree < p.trees.n_trees; tree += pass.shares) {
      for (int64_t column = 0; column < p.width(); ++column) {
        for (int32_t point = 0; point < pass.points; point += kShapPoints) {
          walk.run(tree, column, point);
        }
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    shap_sum(const TreeShapParams p, const ShapPass<T> pass) {
  const int64_t side = p.players + 1, cells = p.outputs * side, run = pass.stride / pass.shares;
  for (int64_t i = first_item(); i < cells * pass.rows; i += item_step()) {
    const int64_t cell = i / pass.rows, r = i % pass.rows;
    T sum = p.bias && cell % side == p.players ? static_cast<const T*>(p.bias)[cell / side] : 0;
    for (int32_t s = 0; s < pass.shares; ++s) sum += pass.sums[cell * pass.stride + s * run + r];
    static_cast<T*>(p.out)[(pass.first_row + r) * cells + cell] = sum;
  }
}

}  // namespace deeptlf::cuda
