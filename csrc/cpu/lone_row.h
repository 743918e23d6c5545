// A walk for one row at a time, on nodes that a caller has had prepared once.
//
// Such a walk waits for memory. Here a node lies in one cache line where the plan has it in three,
// and its indices were bounded when it was made.
#pragma once

#include <algorithm>
#include <vector>

#include "core/params.h"
#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

class LoneRow {
  static constexpr int kAbreast = 16;

  struct alignas(16) Node {
    int32_t slot, limit, links[2];
  };

 public:
  // It stays empty for a forest with categories.
  explicit LoneRow(const HardForestParams& p) {
    const ForestView& forest = p.forest;
    if (forest.n_set_words || !forest.n_nodes) return;
    for (int32_t i = 0; i < forest.n_nodes; ++i) {
      const int32_t* links = p.trees.links + 2ll * i;
      // A child comes after its parent, so every walk ends.
      auto link = [&](int32_t to) { return to < 0 || (to > i && to < forest.n_nodes) ? to : -1; };
      nodes_.push_back({bounded(forest.tests[i], forest.n_slots - 1),
                        forest.limits(p.x)[i],
                        {link(links[0]), link(links[1])}});
    }
    for (int32_t t = 0; t < p.trees.n_trees; ++t) {
      roots_.push_back(lesser(p.trees.tree(forest, t).root(), forest.n_nodes - 1));
    }
    roots_.resize(roots_.size() + kAbreast, -1);
  }

  bool empty() const { return nodes_.empty(); }

  // Writes ~leaf for `count` trees from `first` on, and a few entries more. Several trees go down
  // a level together, so that their loads overlap.
  __attribute__((noinline)) void walk(int32_t first, int32_t count, const int32_t* keys,
                                      int32_t* __restrict leaves) const {
    const Node* nodes = nodes_.data();
    for (int32_t t = 0; t < count; t += kAbreast, leaves += kAbreast) {
      std::copy_n(&roots_[first + t], kAbreast, leaves);
      for (int32_t arrived = 0; arrived >= 0;) {
        arrived = -1;
        DEEPTLF_UNROLL
        for (int j = 0; j < kAbreast; ++j) {
          const int32_t link = leaves[j];
          const Node& node = nodes[uint32_t(greater(link, 0))];
          int32_t child = node.links[keys[uint32_t(node.slot)] > node.limit];
          asm("" : "+r"(child));  // keeps the compiler from a branch
          arrived &= leaves[j] = link < 0 ? link : child;
        }
      }
    }
  }

 private:
  std::vector<Node> nodes_;
  std::vector<int32_t> roots_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
