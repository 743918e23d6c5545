// The arithmetic of a complete soft tree, depth first, on a vector of rows. Nodes are numbered
// from 1 in heap order. The last levels are unrolled, so partial results stay in registers.
//
// A Tree provides gate(node, level), the share that goes to the first child, and leaf(index,
// reach), where leaves are numbered from 0.
#pragma once

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// Gates from whole vectors of logits, four at a time, whose long chains overlap. `Scaled` logits
// are already multiplied by kMinusLog2E.
template <bool Scaled, class T>
DEEPTLF_INLINE void open_gates(const T* logits, int64_t count, T* gates) {
  constexpr int W = kLanes<T>;
  auto gate = [&](int64_t i) DEEPTLF_INLINE_LAMBDA {
    return Scaled ? share_of_one<T>(load(logits + i)) : sigmoid<T>(load(logits + i));
  };
  int64_t i = 0;
  for (; i + 4 * W <= count; i += 4 * W) {
    const Vec<T> four[] = {gate(i), gate(i + W), gate(i + 2 * W), gate(i + 3 * W)};
    for (int j = 0; j < 4; ++j) store(gates + i + j * W, four[j]);
  }
  for (; i < count; i += W) store(gates + i, gate(i));
}

template <int Levels, class Tree, class V>
DEEPTLF_INLINE void descend_unrolled(const Tree& tree, int64_t node, int level, V reach) {
  if constexpr (Levels == 0) {
    tree.leaf(node - (int64_t(1) << level), reach);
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

// subtree(0 or 1, reach) gives the value of the first or the second child.
template <class Tree, class V, class Subtree>
DEEPTLF_INLINE V fold_node(const Tree& tree, int64_t node, int level, V reach, Subtree subtree) {
  const V gate = tree.gate(node, level), to_first = reach * gate, to_second = reach - to_first;
  const V first = subtree(0, to_first), second = subtree(1, to_second);
  const V rise = gate * (first - second);
  tree.gradient(node, level, reach * (first - second), to_second * rise);
  return second + rise;
}

// The node is `base + offset`. The offset is a constant, so a level's addresses share a register.
template <int Levels, class Tree, class V>
DEEPTLF_INLINE V fold_unrolled(const Tree& tree, int64_t base, int level, V reach, int offset = 0) {
  if constexpr (Levels == 0) {
    return tree.leaf(base - (int64_t(1) << level) + offset, reach);
  } else {
    return fold_node(
        tree, base + offset, level, reach, [&](int side, V share) DEEPTLF_INLINE_LAMBDA {
          return fold_unrolled<Levels - 1>(tree, 2 * base, level + 1, share, 2 * offset + side);
        });
  }
}

template <class Tree, class V>
__attribute__((noinline)) V fold_deep(const Tree& shared, int levels, V reach, int64_t node,
                                      int level) {
  const Tree tree = shared;  // a copy that no store can alias
  if (levels == 4) return fold_unrolled<4>(tree, node, level, reach);
  return fold_node(tree, node, level, reach, [&](int side, V share) {
    return fold_deep(shared, levels - 1, share, 2 * node + side, level + 1);
  });
}

// The backward pass. Here leaf() returns the leaf's value, and the result is their weighted sum.
// Its derivatives in each gate, and in the logit of that gate, go to gradient(node, level, in gate,
// in logit). Nothing is divided, so gates may be 0 or 1.
template <class Tree, class V>
DEEPTLF_INLINE V fold(const Tree& tree, int levels, V reach) {
  constexpr int node = 1, level = 0;
  if (levels == 1) return fold_unrolled<1>(tree, node, level, reach);
  if (levels == 2) return fold_unrolled<2>(tree, node, level, reach);
  if (levels == 3) return fold_unrolled<3>(tree, node, level, reach);
  if (levels == 4) return fold_unrolled<4>(tree, node, level, reach);
  return fold_deep(Tree(tree), levels, reach, node, level);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
