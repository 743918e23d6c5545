// The trees and the gate rule of soft_forest, shared by the CPU and CUDA kernels.
//
// A numeric node sends sigmoid(sharpness * (value - threshold)) to the right. Where the value is
// missing, and at a categorical node, the gate is exactly 0 or 1 and no gradient passes.
#pragma once

#include "core/forest.h"

namespace deeptlf {

// Nodes [first_node, first_node + n_nodes), breadth first, and n_nodes + 1 leaves from first_leaf.
struct TreeSpan {
  int32_t first_node, n_nodes, first_leaf;

  // As a link: a node, or ~leaf.
  DEEPTLF_INLINE int32_t root() const { return n_nodes ? first_node : ~first_leaf; }
};

struct SoftNode {
  // Places within the tree: its nodes in order, then its leaves. A child follows its parent.
  int32_t left, right;
  int32_t slot;       // an index into ForestView::slots
  int32_t set_start;  // for ForestView::in_set, or negative at a numeric node
  bool missing_right;
};

// As in ForestView, the sizes are trusted and the contents are not.
struct TreesView {
  const int32_t *tree_start, *links;
  int32_t n_trees, max_nodes, max_depth;

  DEEPTLF_INLINE TreeSpan tree(const ForestView& forest, int32_t index) const {
    const int32_t first = bounded(tree_start[index], forest.n_nodes);
    const int32_t most = lesser(max_nodes, forest.n_nodes - first);
    return {first, bounded(uint32_t(tree_start[index + 1]) - first, most), first + index};
  }

  DEEPTLF_INLINE SoftNode node(const ForestView& forest, const TreeSpan& tree, int32_t i) const {
    const int64_t node = tree.first_node + i;
    auto place = [&](int32_t link) {
      return link < 0 ? tree.n_nodes + bounded(uint32_t(~link) - tree.first_leaf, tree.n_nodes)
                      : bounded(uint32_t(link) - tree.first_node, tree.n_nodes);
    };
    const int32_t test = forest.tests[node], limit = forest.tests[32ll * forest.n_words() + node];
    const bool listed = test < 0 && forest.n_set_words;
    const int32_t slot = bounded(listed ? ~test : test, forest.n_slots - 1);
    return {place(links[2 * node]), place(links[2 * node + 1]), slot,
            listed ? limit & INT32_MAX : -1, bool(forest.slots[slot] & 1)};
  }
};

// Thresholds are held to an eighth of the type's range and values to twice that. Their difference
// is then finite, so a saturated gate has a gradient of zero, not NaN. NaN passes through.
template <class T>
DEEPTLF_INLINE T within_range(T value, T eighths = 1) {
  const T limit = eighths * T(sizeof(T) == 4 ? 0x1p125 : 0x1p1021);
  return value > limit ? limit : value < -limit ? -limit : value;
}

// What the numeric nodes of a group read in a row: NaN where it is missing.
template <class T>
DEEPTLF_INLINE T soft_value(const ForestView& forest, const Group& group, const Matrix& x,
                            int64_t row) {
  const bool gap = forest.wide(x) ? is_missing(forest, group, *x.at<double>(row, group.feature))
                                  : is_missing(forest, group, x.read<float>(row, group.feature));
  return gap ? T(bit_cast<float>(0x7fc00000)) : within_range<T>(x.read<T>(row, group.feature), 2);
}

}  // namespace deeptlf
