// The arithmetic of a complete soft tree, depth first, on a vector of rows. Nodes are numbered
// from 1 in heap order. The last levels are unrolled, so partial results stay in registers.
//
// A Tree provides gate(node, level), the share that goes to the first child, and leaf(node, reach).
#pragma once

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

template <int Levels, class Tree, class V>
DEEPTLF_INLINE void descend_unrolled(const Tree& tree, int64_t node, int level, V reach) {
  if constexpr (Levels == 0) {
    tree.leaf(node, reach);
  } else {
    const V gate = tree.gate(node, level);
    descend_unrolled<Levels - 1>(tree, 2 * node, level + 1, reach * gate);
    descend_unrolled<Levels - 1>(tree, 2 * node + 1, level + 1, reach * (1 - gate));
  }
}

// Tells each leaf the share that reaches it.
template <class Tree, class V>
void descend(const Tree tree, int levels, V reach, int64_t node = 1, int level = 0) {
  if (levels == 1) return descend_unrolled<1>(tree, node, level, reach);
  if (levels == 2) return descend_unrolled<2>(tree, node, level, reach);
  if (levels == 3) return descend_unrolled<3>(tree, node, level, reach);
  if (levels == 4) return descend_unrolled<4>(tree, node, level, reach);
  const V gate = tree.gate(node, level);
  descend(tree, levels - 1, reach * gate, 2 * node, level + 1);
  descend(tree, levels - 1, reach * (1 - gate), 2 * node + 1, level + 1);
}

template <class Tree, class V, class Subtree>
DEEPTLF_INLINE V fold_node(const Tree& tree, int64_t node, int level, V reach, Subtree subtree) {
  const V gate = tree.gate(node, level);
  const V first = subtree(2 * node, reach * gate);
  const V second = subtree(2 * node + 1, reach * (1 - gate));
  tree.gate_gradient(node, level, gate, reach * (first - second));
  return second + gate * (first - second);
}

template <int Levels, class Tree, class V>
DEEPTLF_INLINE V fold_unrolled(const Tree& tree, int64_t node, int level, V reach) {
  if constexpr (Levels == 0) {
    return tree.leaf(node, reach);
  } else {
    return fold_node(tree, node, level, reach, [&](int64_t child, V share) DEEPTLF_INLINE_LAMBDA {
      return fold_unrolled<Levels - 1>(tree, child, level + 1, share);
    });
  }
}

template <class Tree, class V>
V fold_deep(const Tree& shared, int levels, V reach, int64_t node, int level) {
  const Tree tree = shared;  // a copy that no store can alias
  return fold_node(tree, node, level, reach, [&](int64_t child, V share) {
    return levels == 5 ? fold_unrolled<4>(tree, child, level + 1, share)
                       : fold_deep(shared, levels - 1, share, child, level + 1);
  });
}

// The backward pass. Here leaf() returns the leaf's value, and the result is their weighted sum.
// Its derivative in a gate is the node's reach times the difference of its subtrees' values, which
// goes to gate_gradient(node, level, gate, derivative). Nothing is divided, so gates may be 0 or 1.
template <class Tree, class V>
DEEPTLF_INLINE V fold(const Tree& tree, int levels, V reach) {
  constexpr int node = 1, level = 0;
  if (levels == 1) return fold_unrolled<1>(tree, node, level, reach);
  if (levels == 2) return fold_unrolled<2>(tree, node, level, reach);
  if (levels == 3) return fold_unrolled<3>(tree, node, level, reach);
  if (levels == 4) return fold_unrolled<4>(tree, node, level, reach);
  return fold_deep(tree, levels, reach, node, level);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
