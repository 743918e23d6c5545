// Routing many rows through the top of a tree with byte comparisons, and no gather.
//
// The limits that a slot's nodes test are sorted and dealt to *columns*, 255 to each. A column
// holds a byte a row, which counts the limits below the row's key. Each row also has a byte that
// names where it is in the tree. A node has the name of its leftmost *exit*, so going left changes
// nothing, and a node is one *step*: rows that bear its name and exceed its limit take the name of
// its right child. Any shape of tree will do, as long as parents come first.
//
// A tree of up to 255 nodes is folded whole, and its exits are its leaves. Of a larger one the
// first nodes are folded, and rows walk on from the exits. A symmetric tree has one step for each
// level.
#pragma once

#include <span>
#include <vector>

#include "cpu/heap.h"
#include "cpu/keys.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

using Bytes = Vec<int8_t>;

// The rows folded at once. Their names stay in registers, and are enough to hide a step's latency.
constexpr int kFoldVectors = 8, kFoldRows = kFoldVectors * kVectorBytes;

// A vector of bytes holds four vectors of rows, the j-th in byte j of each 32-bit lane, so that
// shifts take the place of shuffles.
DEEPTLF_INLINE Bytes to_bytes(const Ints (&part)[4]) {
  return Bytes(part[0] | part[1] << 8 | part[2] << 16 | part[3] << 24);
}

DEEPTLF_INLINE Ints part_of(Bytes bytes, int j) { return Ints(bytes) >> 8 * j & 255; }

class Folds {
  static constexpr int W = kLanes<int32_t>, kMostNodes = 255;
  // Below this many nodes, one more level costs less to fold than to walk.
  static constexpr int kTopNodes = 4 * kVectorBytes - 1;

  struct Step {
    int32_t column;  // or ~node, if that is categorical
    int8_t limit;    // bytes count down from 127, and a row goes right when its byte is below this
    int8_t from, to;
  };

  struct Column {
    int32_t slot, n_limits;
    int64_t heap;
  };

  struct Top {
    int32_t first_step, n_steps;
    int32_t exits;  // an index into exits_, or -1 if the tree is folded whole
    int8_t root;
    bool symmetric;
  };

 public:
  // Whether folding `rows` at a time beats walking, by a count of cycles.
  static bool pays(const HardForestParams& p, int64_t rows) {
    const double nodes = lesser<double>(p.forest.n_nodes, double(kMostNodes) * p.trees.n_trees);
    const double levels = std::bit_width(uint32_t(nodes / p.trees.n_trees));
    return !p.threshold &&
           4.0 * rows * p.trees.n_trees * levels > 20 * nodes + 2.0 * p.forest.n_bins();
  }

  explicit Folds(const HardForestParams& p) : p_(p), forest_(p.forest), tops_(p.trees.n_trees) {
    steps_.reserve(lesser<int64_t>(forest_.n_nodes, int64_t(kMostNodes) * p.trees.n_trees));
    for (int32_t t = 0; t < p.trees.n_trees; ++t) add_tree(t);
    deal_limits();
  }

  bool all_whole() const { return exits_.empty(); }

  // The links that a tree's names stand for, or null if they are the places of its leaves.
  const int32_t* exits(int32_t tree) const {
    return tops_[tree].exits < 0 ? nullptr : exits_.data() + 256ll * tops_[tree].exits;
  }

  // The vectors of bytes that a tile of kFoldRows needs.
  int64_t tile_size() const { return columns_.size() * kFoldVectors; }

  // Bins one vector of bytes' worth of rows, from keys[slot * stride + r].
  void bin(const int32_t* keys, int64_t stride, Bytes* bytes) const {
    for (const Column& column : columns_) {
      Ints count[4];
      count_below(&heaps_[column.heap], column.n_limits, keys + column.slot * stride, count);
      *bytes = 127 ^ to_bytes(count);
      bytes += kFoldVectors;
    }
  }

  // The name of the exit that each row of a tile takes. Categorical nodes read the keys of `rows`.
  void fold(int32_t tree, const Bytes* tile, const int32_t* keys, int64_t stride, int64_t rows,
            Bytes* names) const {
    const Top& top = tops_[tree];
    const Step *step = steps_.data() + top.first_step, *end = step + top.n_steps;
    Bytes name[kFoldVectors], listed[kFoldVectors];
    DEEPTLF_UNROLL
    for (Bytes& n : name) n = splat(top.root);
    for (; top.symmetric && step < end; ++step) {
      const Bytes *column = tile + int64_t(step->column) * kFoldVectors, limit = splat(step->limit);
      DEEPTLF_UNROLL
      for (int v = 0; v < kFoldVectors; ++v) name[v] = with_bit(name[v], column[v] < limit);
    }
    for (; step < end; ++step) {
      const Bytes* column = listed;
      if (step->column >= 0) [[likely]] {
        column = tile + int64_t(step->column) * kFoldVectors;
      } else {
        test_sets(~step->column, keys, stride, rows, listed);
      }
      const Bytes limit = splat(step->limit), from = splat(step->from), to = splat(step->to);
      DEEPTLF_UNROLL
      for (int v = 0; v < kFoldVectors; ++v) name[v] = take(name[v], from, to, column[v], limit);
    }
    DEEPTLF_UNROLL
    for (int v = 0; v < kFoldVectors; ++v) names[v] = name[v];
  }

 private:
  static DEEPTLF_INLINE Bytes with_bit(Bytes name, Bytes set) {
    using Unsigned = Vec<uint8_t>;
    return Bytes(Unsigned(name) + Unsigned(name) - Unsigned(set));
  }

  static DEEPTLF_INLINE Bytes take(Bytes name, Bytes from, Bytes to, Bytes column, Bytes limit) {
#ifdef __AVX512F__
    const __mmask64 right = _mm512_cmpgt_epi8_mask(__m512i(limit), __m512i(column));
    const __mmask64 moves = _mm512_mask_cmpeq_epi8_mask(right, __m512i(name), __m512i(from));
    asm("" : "+v"(to));  // or each move becomes a broadcast, which competes with the compares
    return Bytes(_mm512_mask_mov_epi8(__m512i(name), moves, __m512i(to)));
#else
    return name ^ ((column < limit) & (from ^ to) & (name == from));
#endif
  }

  // A categorical node as a column of its own: 0 where a row goes right, and 1 elsewhere.
  DEEPTLF_INLINE void test_sets(int32_t node, const int32_t* keys, int64_t stride, int64_t rows,
                                Bytes* column) const {
    const int32_t slot = bounded(~forest_.tests[node], forest_.n_slots - 1);
    const int32_t start = bounded(forest_.limits(p_.x)[node], forest_.n_set_words - 1);
    auto fill = [&](auto word_of) DEEPTLF_INLINE_LAMBDA {
      for (int64_t r = 0; r < rows; r += 4 * W) {
        Ints left[4];
        DEEPTLF_UNROLL
        for (int j = 0; j < 4; ++j) left[j] = word_of(load(keys + slot * stride + r + j * W));
        *column++ = to_bytes(left);
      }
    };
    if constexpr (kMostPicked<int32_t> > 0) {
      if (forest_.group(forest_.slots[slot] >> 1).n_bins() <= 32 * W) {
        const Ints set = ~load(forest_.sets + start, forest_.n_set_words - start);
        return fill([&](auto bin) { return pick<int32_t, 1>(&set, bin >> 5) >> (bin & 31) & 1; });
      }
    }
    fill([&](Ints bin) { return 1 + in_set(forest_, start, bin); });
  }

  bool listed(int32_t node) const { return forest_.tests[node] < 0 && forest_.n_set_words; }

  // Whether the first n nodes are whole levels, each of one numeric test, in heap order.
  bool is_symmetric(const TreeSpan& tree, int32_t n) const {
    if (n < 3 || n & (n + 1)) return false;
    const int32_t *tests = forest_.tests + tree.first_node,
                  *limits = forest_.limits(p_.x) + tree.first_node,
                  *links = p_.trees.links + 2ll * tree.first_node;
    for (int32_t i = 0; i < n; ++i) {
      const int32_t first = std::bit_floor(uint32_t(i) + 1) - 1;
      if (tests[i] < 0 || tests[i] != tests[first] || limits[i] != limits[first]) return false;
    }
    for (int32_t i = 1; i <= 2 * n; ++i) {
      const int32_t expected = i < n ? tree.first_node + i : ~(tree.first_leaf + i - n);
      if (links[i - 1] != expected && (i < n || n == tree.n_nodes)) return false;
    }
    return true;
  }

  // Adds a tree's steps, with the node in place of a numeric one's column.
  void add_tree(int32_t t) {
    const TreeSpan tree = p_.trees.tree(forest_, t);
    const int32_t* links = p_.trees.links + 2ll * tree.first_node;
    const bool symmetric = is_symmetric(tree, lesser(tree.n_nodes, kMostNodes));
    const bool whole = tree.n_nodes <= lesser(symmetric ? kMostNodes : 2 * kTopNodes, kMostNodes);
    const int32_t n = whole ? tree.n_nodes : symmetric ? kMostNodes : kTopNodes;
    Top& top = tops_[t] = {.first_step = int32_t(steps_.size()),
                           .n_steps = symmetric ? int32_t(std::bit_width(uint32_t(n))) : n,
                           .exits = whole ? -1 : int32_t(exits_.size() / 256),
                           .symmetric = symmetric};
    steps_.resize(steps_.size() + top.n_steps);
    exits_.resize(exits_.size() + (whole ? 0 : 256));
    Step* steps = steps_.data() + top.first_step;
    int32_t* exits = whole ? nullptr : &exits_.back() - 255;
    if (symmetric) {
      for (int32_t d = 0; d < top.n_steps; ++d) steps[d].column = tree.first_node + (1 << d) - 1;
      if (!whole) memcpy(exits, links + n - 1, 256 * sizeof(int32_t));
      return;
    }
    uint8_t name[256] = {}, n_exits = 0;
    auto name_of = [&](int32_t link) -> uint8_t {
      const uint32_t node = uint32_t(link) - tree.first_node;
      if (whole) {  // without a branch, which could not be predicted
        const uint8_t leaf = bounded(uint32_t(~link) - tree.first_leaf, n), sign = link >> 31;
        return (leaf & sign) | (name[node & 255] & ~sign);
      }
      if (node < uint32_t(n)) return name[node];
      exits[n_exits] = link;
      return n_exits++;
    };
    for (int32_t i = n - 1; i >= 0; --i) {
      const int32_t node = tree.first_node + i;
      const uint8_t from = name_of(links[2 * i]), to = name_of(links[2 * i + 1]);
      steps[i] = {listed(node) ? ~node : node, 1, int8_t(from), int8_t(to)};
      name[i] = from;
    }
    top.root = name[0];
  }

  // Makes the columns, and gives each numeric step its column and limit. The plan has ranked the
  // limits already, as bins, so nothing needs sorting.
  void deal_limits() {
    // For each slot and bin: 0 if unused, then 1 + a node that tests it, then ~(column, rank).
    std::vector<int64_t> uses(2ll * forest_.n_bins());
    std::vector<std::span<int64_t>> of_slot(forest_.n_slots);
    const int32_t last_slot = forest_.n_slots - 1;
    for (int32_t s = 0; s <= last_slot; ++s) {
      const Group group = forest_.group(forest_.slots[s] >> 1);
      const int64_t first = 2ll * group.first_bin + (forest_.slots[s] & 1) * group.n_bins();
      of_slot[s] = {&uses[first], size_t(group.n_bins())};
    }
    const int32_t *slots = forest_.tests, *bins = slots + 2 * 32ll * forest_.n_words();
    auto use_of = [=, spans = of_slot.data()](int32_t node) -> int64_t& {
      const std::span<int64_t> own = spans[bounded(slots[node], last_slot)];
      return own[bounded(bins[node], own.size() - 1)];
    };

    for (const Step& step : steps_) {
      if (step.column >= 0) use_of(step.column) = 1 + step.column;
    }
    for (int32_t s = 0; s <= last_slot; ++s) {
      int32_t limits[kMostNodes], n = 0;
      for (int64_t& use : of_slot[s]) {
        if (use <= 0) continue;
        limits[n] = forest_.limits(p_.x)[use - 1];
        use = ~(int64_t(columns_.size()) << 8 | n);
        if (++n == kMostNodes) add_column(s, limits, std::exchange(n, 0));
      }
      if (n) add_column(s, limits, n);
    }
    heaps_.resize(heaps_.size() + W);
    for (Step& step : steps_) {
      if (step.column < 0) continue;
      const int64_t place = ~use_of(step.column);
      step.column = int32_t(place >> 8);
      step.limit = int8_t(127 - (place & 255));
    }
  }

  void add_column(int32_t slot, const int32_t* limits, int32_t n) {
    columns_.push_back({slot, n, int64_t(heaps_.size())});
    heaps_.resize(heaps_.size() + std::bit_ceil(uint32_t(n) + 1));
    fill_heap(&heaps_[columns_.back().heap], n, [&](int64_t i) { return limits[i]; });
  }

  const HardForestParams& p_;
  const ForestView forest_;
  std::vector<Top> tops_;
  std::vector<Step> steps_;
  std::vector<Column> columns_;
  std::vector<int32_t> heaps_, exits_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
