// One group's rows in the order of their bins, so that a bin's gradient is summed in registers.
#pragma once

#include "cpu/bins.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

constexpr int64_t kGradRows = 1024;  // a chunk of the gradient for these fits in the L2 cache

struct SortedRows {
  // Each bin ends in a mispredicted branch, which takes this many rows to repay.
  static constexpr int kRowsPerBin = 8;

  // A list for each bin, of rows counted from the range's beginning. It ends in -1.
  int16_t first[kGradRows / kRowsPerBin], next[kGradRows];

  static bool repay(const Group& group, Range rows) {
    return int64_t(kRowsPerBin) * group.n_bins() <= rows.end - rows.begin;
  }

  // Of at most kGradRows rows that `repay` it.
  void sort(const Bins& bins, int32_t g, Range rows) {
    memset(first, -1, sizeof first);
    bins.each_row(g, rows, [&](int64_t i, int32_t bin) {
      next[i] = first[bin];
      first[bin] = int16_t(i);
    });
  }

  template <class F>
  DEEPTLF_INLINE void each_row(int32_t bin, const F& body) const {
    for (int64_t row = first[bin]; row >= 0; row = next[row]) body(row);
  }
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
