#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace deeptlf {

// A link is an index into `nodes`, or the complement of an index into `leaves`.
struct FlatTrees {
  std::vector<int64_t> nodes, leaves;    // indices into the source arrays
  std::vector<int32_t> roots, children;  // links: one a tree, and two a node
};

// Tree t is [tree_start[t], tree_start[t + 1]) of `left` and `right`, with its root first. These
// index within the tree, and left is -1 at a leaf. Throws std::invalid_argument on any other shape.
FlatTrees breadth_first(std::span<const int64_t> tree_start, std::span<const int64_t> left,
                        std::span<const int64_t> right);

}  // namespace deeptlf
