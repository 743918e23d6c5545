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
//
// Before a tree is folded, each of its categorical nodes becomes a column of its own, so that no
// step branches. Where a feature has few categories, that is a byte shuffle of the node's set.
#pragma once

#include <span>
#include <vector>

#include "cpu/heap.h"
#include "cpu/keys.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

using Bytes = Vec<int8_t>;

// The most rows folded at once. Their names stay in registers, and are enough to hide a step's
// latency.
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

  // A shuffle looks up 16 bytes. Their top bits stay clear, so that they compare as positive.
  static constexpr int kSetBits = 7, kMostShuffled = 16 * kSetBits;

  // Bytes stand four times in a word, because a load can broadcast a word and not a byte.
  struct Step {
    int32_t column;  // times kVectorBytes
    uint32_t limit;  // bytes count down from 127, and a row goes right when its byte is below this
    uint32_t from, to;
  };

  // A categorical slot has two: the byte of a set that holds a row's bin, and the bit in it.
  struct Column {
    int32_t slot, n_limits;  // n_limits is kByte or kBit for those
    int64_t heap;
  };
  static constexpr int32_t kByte = -1, kBit = -2;

  struct Set {
    int8_t left[16];  // the bins that go left
    int32_t column;   // the first of its two, or -1 if there are too many bins to shuffle
    int32_t node;
  };

  struct Top {
    int32_t first_step, n_steps, first_set, n_sets;
    int32_t exits;  // an index into exits_, or -1 if the tree is folded whole
    int8_t root;
    bool symmetric;
  };

 public:
  // Whether folding `rows` at a time beats walking, by a count of cycles.
  static bool pays(const HardForestParams& p, const Folds* ready, int64_t rows) {
    const double nodes = lesser<double>(p.forest.n_nodes, double(kMostNodes) * p.trees.n_trees);
    const double levels = std::bit_width(uint32_t(nodes / p.trees.n_trees));
    const double cost = ready ? ready->cycles() : 24 * nodes + 2.0 * p.forest.n_bins();
    return !p.threshold && 4.0 * rows * p.trees.n_trees * levels > cost;
  }

  explicit Folds(const HardForestParams& p)
      : forest_(p.forest), trees_(p.trees), limits_(p.forest.limits(p.x)), tops_(p.trees.n_trees) {
    steps_.reserve(lesser<int64_t>(forest_.n_nodes, int64_t(kMostNodes) * p.trees.n_trees));
    for (int32_t t = 0; t < p.trees.n_trees; ++t) add_tree(t);
    deal_limits();
  }

  bool all_whole() const { return exits_.empty(); }

  // The links that a tree's names stand for, or null if they are the places of its leaves.
  const int32_t* exits(int32_t tree) const {
    return tops_[tree].exits < 0 ? nullptr : exits_.data() + 256ll * tops_[tree].exits;
  }

  // The columns of a tile: those of the slots, and then room for one tree's categorical nodes.
  int64_t n_columns() const { return columns_.size() + most_sets_; }

  // Bins one vector of bytes' worth of rows, from keys[slot * stride + r], into a tile whose
  // columns have `vectors` each.
  void bin(const int32_t* keys, int64_t stride, Bytes* bytes, int64_t vectors) const {
    for (const Column& column : columns_) {
      const int32_t* own = keys + column.slot * stride;
      Ints part[4];
      if (column.n_limits >= 0) {
        count_below(&heaps_[column.heap], column.n_limits, own, part);
        *bytes = 127 ^ to_bytes(part);
      } else {
        DEEPTLF_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Ints bin = load(own + j * W) & 127, byte = bin * 147 >> 10;  // bin / kSetBits
          part[j] = column.n_limits == kByte ? byte & 15 : splat(1) << (bin - kSetBits * byte);
        }
        *bytes = to_bytes(part);
      }
      bytes += vectors;
    }
  }

  // The name of the exit that each row of a tile takes. Large sets read the keys of `rows`.
  template <int V>
  void fold(int32_t tree, Bytes* tile, const int32_t* keys, int64_t stride, int64_t rows,
            Bytes* names) const {
    const Top& top = tops_[tree];
    Bytes* tested = tile + columns_.size() * V;
    for (const Set& set : std::span(sets_).subspan(top.first_set, top.n_sets)) {
      if (set.column >= 0) {
        const Bytes* bins = tile + int64_t(set.column) * V;
        DEEPTLF_UNROLL
        for (int v = 0; v < V; ++v) tested[v] = look_up(set.left, bins[v]) & bins[V + v];
      } else {
        test_large_set(set.node, keys, stride, rows, tested);
      }
      tested += V;
    }

    const Step *step = steps_.data() + top.first_step, *end = step + top.n_steps;
    auto column_of = [&](const Step* s) DEEPTLF_INLINE_LAMBDA {
#ifdef __aarch64__
      char* column = reinterpret_cast<char*>(tile) + int64_t(s->column) * V;
      asm("" : "+r"(column));  // or each vector gets an address of its own, and none load in pairs
      return reinterpret_cast<const Bytes*>(column);
#else
      return reinterpret_cast<const Bytes*>(reinterpret_cast<char*>(tile) + int64_t(s->column) * V);
#endif
    };
    Bytes name[V];
    DEEPTLF_UNROLL
    for (Bytes& n : name) n = splat(top.root);
    for (; top.symmetric && step < end; ++step) {
      const Bytes *column = column_of(step), limit = spread(step->limit);
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) name[v] = with_bit(name[v], column[v] < limit);
    }
    for (; step < end; ++step) {
      const Bytes* column = column_of(step);
      const Bytes limit = spread(step->limit), from = spread(step->from), to = spread(step->to);
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) name[v] = take(name[v], from, to, column[v], limit);
    }
    DEEPTLF_UNROLL
    for (int v = 0; v < V; ++v) names[v] = name[v];
  }

 private:
  // What folding one vector of rows costs.
  double cycles() const { return 2.0 * steps_.size() + 30.0 * tops_.size() + 100.0 * n_columns(); }

  static uint32_t fourfold(uint8_t byte) { return byte * 0x01010101u; }
  static DEEPTLF_INLINE Bytes spread(uint32_t word) { return Bytes(splat(word)); }

  // table[index], for indices below 16.
  static DEEPTLF_INLINE Bytes look_up(const int8_t (&table)[16], Bytes index) {
#if defined(__AVX512F__)
    const __m512i all = _mm512_maskz_broadcast_i32x4(-1, _mm_loadu_si128((const __m128i*)table));
    return Bytes(_mm512_shuffle_epi8(all, __m512i(index)));
#elif defined(__AVX2__)
    const __m256i all = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
    return Bytes(_mm256_shuffle_epi8(all, __m256i(index)));
#elif defined(__aarch64__)
    return vqtbl1q_s8(vld1q_s8(table), uint8x16_t(index));
#else
    for (int i = 0; i < kVectorBytes; ++i) index[i] = table[index[i] & 15];
    return index;
#endif
  }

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
#elif defined(__aarch64__)
    return vbslq_s8(vcltq_s8(column, limit) & vceqq_s8(name, from), to, name);
#else
    return name ^ ((column < limit) & (from ^ to) & (name == from));
#endif
  }

  // A node with many categories as a column: 0 where a row goes right, and 1 elsewhere.
  DEEPTLF_INLINE void test_large_set(int32_t node, const int32_t* keys, int64_t stride,
                                     int64_t rows, Bytes* column) const {
    const int32_t slot = bounded(~forest_.tests[node], forest_.n_slots - 1);
    const int32_t start = bounded(limits_[node], forest_.n_set_words - 1);
    auto fill = [&](auto word_of) DEEPTLF_INLINE_LAMBDA {
      for (int64_t r = 0; r < rows; r += 4 * W) {
        Ints left[4];
        DEEPTLF_UNROLL
        for (int j = 0; j < 4; ++j) left[j] = word_of(load(keys + slot * stride + r + j * W));
        *column++ = to_bytes(left);
      }
    };
    if constexpr (kMostPicked<int32_t> > 0) {
      const int32_t n_bins = forest_.group(forest_.slots[slot] >> 1).n_bins();
      if (n_bins <= 32 * W) {
        const Ints set = ~load(forest_.sets + start, forest_.n_set_words - start);
        return fill([&](auto bin) { return pick<int32_t, 1>(&set, bin >> 5) >> (bin & 31) & 1; });
      }
#ifdef __aarch64__
      if (n_bins <= 32 * 4 * W) {  // one instruction looks into four vectors
        const int32_t words = forest_.n_set_words - start;
        Ints set[4];
        for (int i = 0; i < 4; ++i) {
          set[i] = ~load(forest_.sets + start + lesser(i * W, words), words - i * W);
        }
        return fill([&](auto bin) { return pick<int32_t, 4>(set, bin >> 5) >> (bin & 31) & 1; });
      }
#endif
    }
    fill([&](Ints bin) { return 1 + in_set(forest_, start, bin); });
  }

  bool listed(int32_t node) const { return forest_.tests[node] < 0 && forest_.n_set_words; }

  // Whether the first n nodes are whole levels, each of one numeric test, in heap order.
  bool is_symmetric(const TreeSpan& tree, int32_t n) const {
    if (n < 3 || n & (n + 1)) return false;
    const int32_t *tests = forest_.tests + tree.first_node, *limits = limits_ + tree.first_node,
                  *links = trees_.links + 2ll * tree.first_node;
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

  // Adds a tree's steps, with the node in place of the column, or ~n for the tree's n-th set.
  void add_tree(int32_t t) {
    const TreeSpan tree = trees_.tree(forest_, t);
    const int32_t* links = trees_.links + 2ll * tree.first_node;
    const bool symmetric = is_symmetric(tree, lesser(tree.n_nodes, kMostNodes));
    const bool whole = tree.n_nodes <= lesser(symmetric ? kMostNodes : 2 * kTopNodes, kMostNodes);
    const int32_t n = whole ? tree.n_nodes : symmetric ? kMostNodes : kTopNodes;
    Top& top = tops_[t] = {.first_step = int32_t(steps_.size()),
                           .n_steps = symmetric ? int32_t(std::bit_width(uint32_t(n))) : n,
                           .first_set = int32_t(sets_.size()),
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
      steps[i] = {node, 0, fourfold(from), fourfold(to)};
      name[i] = from;
    }
    top.root = name[0];
    for (int32_t i = 0; forest_.n_set_words && i < n; ++i) {
      if (!listed(tree.first_node + i)) continue;
      sets_.push_back({.node = tree.first_node + i});
      steps[i].column = ~top.n_sets++;
    }
    most_sets_ = greater(most_sets_, top.n_sets);
  }

  // Gives each small set its bits, and its slot's two columns.
  void deal_sets() {
    std::vector<int32_t> first_column(sets_.empty() ? 0 : forest_.n_slots, -1);
    for (Set& set : sets_) {
      const int32_t slot = bounded(~forest_.tests[set.node], forest_.n_slots - 1);
      const int32_t n_bins = forest_.group(forest_.slots[slot] >> 1).n_bins();
      if (n_bins <= kMostShuffled && first_column[slot] < 0) {
        first_column[slot] = int32_t(columns_.size());
        columns_.insert(columns_.end(), {{slot, kByte}, {slot, kBit}});
      }
      if ((set.column = first_column[slot]) < 0) continue;
      auto word = [&](uint32_t bin) -> uint64_t {
        const uint32_t at = uint32_t(limits_[set.node]) + bin / 32;
        return uint32_t(forest_.sets[bounded(at, forest_.n_set_words - 1)]);
      };
      for (int32_t bin = 0; bin < n_bins; bin += kSetBits) {
        set.left[bin / kSetBits] = ~((word(bin + 32) << 32 | word(bin)) >> bin % 32) & 127;
      }
    }
  }

  // Makes the columns, and gives each step its column and limit. The plan has ranked the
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
        limits[n] = limits_[use - 1];
        use = ~(int64_t(columns_.size()) << 8 | n);
        if (++n == kMostNodes) add_column(s, limits, std::exchange(n, 0));
      }
      if (n) add_column(s, limits, n);
    }
    heaps_.resize(heaps_.size() + W);
    deal_sets();
    if (n_columns() > INT32_MAX / kVectorBytes) throw std::bad_alloc();
    for (Step& step : steps_) {
      const int64_t place =
          step.column < 0 ? (columns_.size() + ~step.column) << 8 | 126 : ~use_of(step.column);
      step.column = int32_t(place >> 8) * kVectorBytes;
      step.limit = fourfold(127 - (place & 255));
    }
  }

  void add_column(int32_t slot, const int32_t* limits, int32_t n) {
    columns_.push_back({slot, n, int64_t(heaps_.size())});
    heaps_.resize(heaps_.size() + std::bit_ceil(uint32_t(n) + 1));
    fill_heap(&heaps_[columns_.back().heap], n, [&](int64_t i) { return limits[i]; });
  }

  const ForestView forest_;
  const TreesView trees_;
  const int32_t* const limits_;
  int32_t most_sets_ = 0;
  std::vector<Set> sets_;
  std::vector<Top> tops_;
  std::vector<Step> steps_;
  std::vector<Column> columns_;
  std::vector<int32_t> heaps_, exits_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
