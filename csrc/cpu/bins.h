// Binning rows for tree_linear. A numeric group's cuts are searched as a heap of float32 keys.
// Categories, unrounded float64 and a few rows take the scalar search, find_bins.
#pragma once

#include "cpu/heap.h"
#include "cpu/keys.h"
#include "cpu/tasks.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

constexpr int kBinRows = 16;

// The greatest float32 key that lies below a cut.
inline int32_t key_below(int64_t cut) {
  const int64_t top = key_of(__builtin_inf()), held = greater(lesser(cut, top), -top);
  const float near = float(bit_cast<double>(held < 0 ? INT64_MIN - held : held));
  return key_of(near) - (key_of(double(near)) >= cut);
}

// The bins of a block of rows, as [row / kBinRows][group][row % kBinRows].
class Bins {
  static constexpr int W = kLanes<int32_t>, kTile = 4 * W;

 public:
  // A block is long enough to repay building the table, and no longer.
  explicit Bins(const TreeLinearParams& p)
      : p_(p),
        groups_(p.forest.n_groups),
        block_(round_up(
            lesser(p.x.rows, ceil_div(greater<int64_t>(1 << 18, 8ll * p.forest.n_bins()), groups_)),
            kTile)),
        has_heaps_(!p.forest.wide(p.x) && 3 * p.x.rows * groups_ > p.forest.n_bins()),
        bins_(block_ * groups_),
        heaps_(has_heaps_ * (2ll * p.forest.n_bins() + W)) {
    const KeepDenormals keep;
    for (int32_t g = 0; has_heaps_ && g < groups_; ++g) build_heap(p.forest.group(g));
  }

  // Calls body(first row, rows) with each block's bins in place.
  template <class F>
  void each_block(const Threads& threads, const F& body) const {
    for (int64_t first = 0; first < p_.x.rows; first += block_) {
      const int64_t rows = lesser(block_, p_.x.rows - first);
      parallel_ranges(threads, rows, kTile, 8.0 * groups_, [&](Range range) {
        const KeepDenormals keep;
        for (int64_t row = range.begin; row < range.end; row += kTile) {
          fill(first, row, lesser<int64_t>(kTile, range.end - row));
        }
      });
      body(first, rows);
    }
  }

  int32_t* at(int64_t row, int64_t group) const {
    return bins_.data() + (row & -kBinRows) * groups_ + group * kBinRows + (row & (kBinRows - 1));
  }

  // Calls body(i, bin within the group) for the i-th of `rows`, which begin at a multiple of
  // kBinRows.
  template <class F>
  DEEPTLF_INLINE void each_row(int32_t g, Range rows, const F& body) const {
    const int32_t first_bin = p_.forest.group(g).first_bin;
    for (int64_t row = rows.begin; row < rows.end; row += kBinRows) {
      const int32_t* bin = at(row, g);
      for (int64_t i = 0; i < lesser<int64_t>(kBinRows, rows.end - row); ++i) {
        body(row - rows.begin + i, bin[i] - first_bin);
      }
    }
  }

  int64_t block() const { return block_; }

  // False only if none of the block's first `rows` rows lacks the group's value.
  bool may_have_gap(int64_t rows, int32_t g) const {
    const int32_t gap = p_.forest.group(g).first_bin + kMissingBin;
    const int64_t entries = p_.forest.first_entry(gap + 1) - p_.forest.first_entry(gap);
    if (64 * entries < rows) return true;  // looking would cost more than it could save
    Ints found{};
    for (int64_t row = 0; row < rows; row += W) {
      found |= (load(at(row, g)) == gap) & (lane_numbers<int32_t>() < int32_t(rows - row));
    }
    int32_t any = 0;
    for (int i = 0; i < W; ++i) any |= found[i];
    return any;
  }

 private:
  // The heap fits in twice the group's bins.
  int32_t* heap(const Group& group) const { return heaps_.data() + 2ll * group.first_bin; }

  void build_heap(const Group& group) const {
    if (group.categorical()) return;
    const int64_t* cuts = p_.forest.cuts + group.first_cut;
    fill_heap(heap(group), group.n_cuts, [&](int64_t i) { return key_below(cuts[i]); });
  }

  void fill(int64_t first, int64_t row, int64_t rows) const {
    const ForestView forest = p_.forest;
    NumericKeys<kTile> source(forest, p_.x, first + row, rows);
    alignas(64) int32_t keys[kTile] = {};
    for (int32_t g = 0; g < groups_; ++g) {
      const Group group = forest.group(g);
      if (has_heaps_ && !group.categorical()) {
        source.fill(group, INT32_MIN, keys);
        descend(group, keys, row, g);
        continue;
      }
      for (int64_t r = 0; r < rows; r += kBinRows) {
        int32_t* bins = at(row + r, g);
        const int count = rows - r == 1 ? 1 : kBinRows;
        (count == 1 ? find_bins<1> : find_bins<kBinRows>)(forest, group, p_.x, first + row + r,
                                                          bins);
        for (int i = 0; i < count; ++i) bins[i] += group.first_bin;
      }
    }
  }

  DEEPTLF_INLINE void descend(const Group& group, const int32_t* keys, int64_t row,
                              int32_t g) const {
    Ints passed[kTile / W];
    count_below(heap(group), group.n_cuts, keys, passed);
    DEEPTLF_UNROLL
    for (int v = 0; v < kTile / W; ++v) {
      // Only a forged forest, whose heaps overlap, can count too many.
      const Ints bin = kBaseBin + (passed[v] < group.n_cuts ? passed[v] : group.n_cuts);
      store(at(row + v * W, g),
            group.first_bin + (load(keys + v * W) == INT32_MIN ? kMissingBin : bin));
    }
  }

  const TreeLinearParams& p_;
  const int64_t groups_, block_;
  const bool has_heaps_;
  const Scratch<int32_t> bins_, heaps_;
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
