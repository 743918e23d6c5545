// The leaves that a block of rows reaches: by folds where they pay, and otherwise by a walk.
//
// The walk takes thousands of (tree, row) pairs down one level at a time. They do not depend on
// each other and nothing branches on a test, so many loads are in flight, even for a single row.
#pragma once

#include <optional>

#include "cpu/folds.h"
#include "cpu/lone_row.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// What a walk reads.
struct Nodes {
  ForestView forest;
  const int32_t *slots, *limits, *links;
  uint32_t last_node, last_slot;

  // The link that a row follows from a node, given the row's keys[slot * stride].
  template <bool Categorical>
  DEEPTLF_INLINE int32_t child(uint32_t node, const int32_t* keys, uint64_t stride) const {
    uint64_t at = lesser(node, last_node);
    asm("" : "+r"(at));  // keeps the compiler from gathers, which are slower
    const int32_t test = slots[at], limit = limits[at], listed = Categorical ? test >> 31 : 0;
    const int32_t key = keys[lesser<uint32_t>(test ^ listed, last_slot) * stride];
    uint64_t right = key > limit;
    if (Categorical) {
      right = (right & ~listed) | (forest.in_set(limit & listed, key & listed) & listed);
    }
    return links[2 * at + right];
  }
};

// What `make_folds` gives.
struct Kept {
  Folds folds;
  LoneRow lone_row;
};

// What the threads of one call share.
struct Routes {
  const HardForestParams& p;
  const Kept* const kept;
  std::optional<Folds> own_folds;
  const Folds* folds = nullptr;
  Nodes nodes;
  // Moved nodes compare float32 keys, which get slots of their own after the others if those hold
  // the bins of float64 values.
  int32_t n_slots;
  std::vector<int32_t> moved;

  Routes(const HardForestParams& params, int64_t rows_a_thread)
      : p(params), kept(static_cast<const Kept*>(p.folds)), n_slots(p.forest.n_slots) {
    if (Folds::pays(p, kept ? &kept->folds : nullptr, rows_a_thread)) {
      folds = kept ? &kept->folds : &own_folds.emplace(p);
    }
    const int32_t n = p.forest.n_nodes, *slots = p.forest.tests, *limits = p.forest.limits(p.x);
    if (p.threshold) {
      const int32_t spare = p.forest.wide(p.x) ? n_slots : 0;
      moved.resize(2ll * n);
      for (int32_t i = 0; i < n; ++i) {
        moved[i] = p.moved(i) ? uint32_t(slots[i]) + spare : slots[i];
        moved[n + i] = p.moved(i) ? key_of(p.threshold[i]) - 1 : limits[i];
      }
      slots = moved.data(), limits = slots + n, n_slots += spare;
    }
    nodes = {p.forest, slots, limits, p.trees.links, uint32_t(n - 1), uint32_t(n_slots - 1)};
  }
};

// One thread's block of rows.
class Router {
  static constexpr int W = kLanes<int32_t>, kPairs = 1024, kAbreast = 8;
  static constexpr int kFewRows = 8;  // which are quicker one at a time

 public:
  // Rows in a block, a power of two; and the trees that `reach` takes at once.
  const int64_t block, run;

  Router(const Routes& routes, int64_t rows)
      : block(!routes.folds && rows < kFewRows
                  ? 1
                  : lesser<int64_t>(std::bit_ceil(uint64_t(rows)), longest_block(routes))),
        run(greater<int64_t>(16, kPairs / block)),
        routes_(routes),
        p_(routes.p),
        folds_(routes.folds),
        tiles_(folds_ ? ceil_div(block, kFoldRows) : 0),
        vectors_(lesser<int64_t>(ceil_div(block, kVectorBytes), kFoldVectors)),
        stride_(block < 4 && !folds_ ? block : round_up(block, 4 * W) + W),
        keys_(routes.n_slots * stride_),
        bytes_(tiles_ ? tiles_ * (folds_->n_columns() + 1) * vectors_ : 0),
        links_(run * block + 4 * W),
        pairs_(2 * greater<int64_t>(kPairs, block)) {}

  void load_rows(int64_t row, int64_t rows) {
    rows_ = rows;
    ForestView rounded = p_.forest;
    rounded.keeps_float64 = false;
    for (int64_t r = 0; r < rows; r += 4 * W) {
      const int64_t count = lesser<int64_t>(4 * W, rows - r);
      int32_t* keys = keys_.data() + r;
      fill_keys(p_.forest, row + r, count, keys);
      if (routes_.n_slots > p_.forest.n_slots) {
        fill_keys(rounded, row + r, count, keys + p_.forest.n_slots * stride_);
      }
      if (folds_)
        folds_->bin(keys, stride_, tile(r / kFoldRows) + r % kFoldRows / (4 * W), vectors_);
    }
  }

  bool folds_whole(int32_t tree) const { return folds_ && !folds_->exits(tree); }

  // Each row's exit from the folded part of a tree, in the order of `part_of`.
  const Bytes* fold(int32_t tree) const {
    Bytes* names = tile(tiles_);
    const auto fold = vectors_ == 1   ? &Folds::fold<1>
                      : vectors_ == 2 ? &Folds::fold<2>
                      : vectors_ == 4 ? &Folds::fold<4>
                                      : &Folds::fold<kFoldVectors>;
    for (int64_t r = 0; r < rows_; r += kFoldRows) {
      (folds_->*fold)(tree, tile(r / kFoldRows), keys_.data() + r, stride_,
                      lesser<int64_t>(kFoldRows, rows_ - r), names + r / kVectorBytes);
    }
    return names;
  }

  // [tree - first][block]: the number in the forest of each row's leaf, for up to `run` trees.
  const int32_t* reach(int32_t first, int32_t count) const {
    int32_t* links = links_.data();
    if (block == 1 && !folds_ && routes_.kept && !routes_.kept->lone_row.empty()) {
      routes_.kept->lone_row.walk(first, count, keys_.data(), links);
    } else if (block == 1 && !folds_) {
      const ForestView forest = p_.forest;
      const TreesView trees = p_.trees;
      for (int32_t i = 0; i < count; ++i) links[i] = trees.tree(forest, first + i).root();
      forest.n_set_words ? walk_alone<true>(links, count) : walk_alone<false>(links, count);
    } else {
      route(first, count);
    }
    const int32_t last_leaf = p_.n_leaves() - 1;
    for (int64_t i = 0, n = count * block; i < n; ++i) links[i] = bounded(~links[i], last_leaf);
    return links;
  }

 private:
  // Fills links_ with ~leaf.
  void route(int32_t first, int32_t count) const {
    int32_t *links = links_.data(), *pair = pairs_.data();
    int32_t* node = pair + greater<int64_t>(kPairs, block);
    int64_t n = 0;
    for (int32_t i = 0; i < count; ++i) {
      const TreeSpan tree = p_.trees.tree(p_.forest, first + i);
      int32_t* own = links + i * block;
      if (folds_) {
        const Bytes* names = fold(first + i);
        for (int64_t r = 0; r < rows_; r += W) {
          store(own + r, ~(tree.first_leaf + part_of(names[r / (4 * W)], r / W % 4)));
        }
        const int32_t* exits = folds_->exits(first + i);
        if (!exits) continue;
        for (int64_t r = 0; r < rows_; ++r) node[n + r] = exits[~own[r] - tree.first_leaf];
      } else {
        for (int64_t r = 0; r < rows_; ++r) node[n + r] = tree.root();
      }
      for (int64_t r = 0; r < rows_; ++r) pair[n + r] = int32_t(i * block + r);
      n += rows_;
      if (n + rows_ > kPairs) walk(pair, node, std::exchange(n, 0));
    }
    walk(pair, node, n);
  }

  // Trees that are walked want many rows while they are in cache; folds want their bytes in L1.
  static int64_t longest_block(const Routes& routes) {
    if (routes.folds && routes.folds->all_whole()) return kFoldRows;
    const uint64_t fitting = (1 << 16) / greater(routes.n_slots, 1);
    return greater<int64_t>(kFoldRows, std::bit_floor(lesser<uint64_t>(fitting, 4096)));
  }

  Bytes* tile(int64_t i) const { return bytes_.data() + i * folds_->n_columns() * vectors_; }

  void fill_keys(const ForestView& forest, int64_t row, int64_t rows, int32_t* keys) const {
    if (stride_ > block) return fill_slots<4 * W>(forest, p_.x, row, rows, keys, stride_);
    for (int32_t s = 0; s < forest.n_slots; ++s) {
      const int32_t slot = forest.slots[s];
      for (int64_t r = 0; r < rows; ++r) {
        fill_slot<1>(forest, slot, forest.group(slot >> 1), p_.x, row + r, keys + s * stride_ + r);
      }
    }
  }

  // Takes n pairs from their nodes to their leaves. A pair is its place in links_.
  void walk(int32_t* pair, int32_t* node, int64_t n) const {
    int32_t* links = links_.data();
    bool some_arrived = true;
    // The count of levels matters only to a forged forest, which may have a cycle.
    for (int32_t level = 0; n && level <= p_.trees.max_depth; ++level) {
      if (some_arrived) {
        int64_t kept = 0;
        for (int64_t i = 0; i < n; ++i) {
          const int32_t at = pair[i], link = node[i];
          links[at] = link, pair[kept] = at, node[kept] = link;
          kept += link >= 0;
        }
        n = kept;
      }
      some_arrived =
          p_.forest.n_set_words ? advance<true>(pair, node, n) : advance<false>(pair, node, n);
    }
  }

  // Takes each pair down a level, and says whether any has reached its leaf.
  template <bool Categorical>
  __attribute__((noinline)) bool advance(const int32_t* pair, int32_t* node, int64_t n) const {
    const Nodes nodes = routes_.nodes;
    const int32_t* keys = keys_.data();
    const uint64_t stride = stride_, row_mask = block - 1;
    int32_t signs = 0;
    for (int64_t i = 0; i < n; ++i) {
      signs |= node[i] = nodes.child<Categorical>(node[i], keys + (pair[i] & row_mask), stride);
    }
    return signs < 0;
  }

  // A lone row takes a few trees at a time, whose places fit in registers.
  template <bool Categorical>
  __attribute__((noinline)) void walk_alone(int32_t* links, int32_t count) const {
    const Nodes nodes = routes_.nodes;
    const int32_t* keys = keys_.data();
    std::fill_n(links + count, kAbreast, -1);
    for (int32_t* group = links; group < links + count; group += kAbreast) {
      int32_t link[kAbreast], arrived = 0;
      DEEPTLF_UNROLL
      for (int j = 0; j < kAbreast; ++j) link[j] = group[j];
      for (int32_t levels = p_.trees.max_depth; levels > 0 && arrived >= 0; --levels) {
        arrived = -1;
        DEEPTLF_UNROLL
        for (int j = 0; j < kAbreast; ++j) {
          int32_t child = nodes.child<Categorical>(link[j], keys, 1);
          asm("" : "+r"(child));  // keeps the compiler from a branch
          arrived &= link[j] = link[j] < 0 ? link[j] : child;
        }
      }
      DEEPTLF_UNROLL
      for (int j = 0; j < kAbreast; ++j) group[j] = link[j];
    }
  }

  const Routes& routes_;
  const HardForestParams& p_;
  const Folds* const folds_;
  const int64_t tiles_, vectors_, stride_;  // vectors_ is those in a tile's column
  const Scratch<int32_t> keys_;  // [slot][stride_], padded so that slots fall in different sets
  const Scratch<Bytes> bytes_;   // each tile's columns, and then the names
  const Scratch<int32_t> links_, pairs_;
  int64_t rows_ = 0;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
