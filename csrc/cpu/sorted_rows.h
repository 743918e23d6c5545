// One group's rows in the order of their bins, so that a bin's gradient is summed in registers.
#pragma once

#include "cpu/bins.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

constexpr int64_t kGradRows = 1024;  // a chunk of the gradient for these fits in the L2 cache

struct SortedRows {
  // Each bin ends in a mispredicted branch, which takes this many rows to repay.
  static constexpr int kRowsPerBin = 8;

  // Bin b holds row[start[b]] up to row[start[b + 1]], counted from the range's beginning.
  uint16_t start[kGradRows / kRowsPerBin + 2], row[kGradRows];

  static bool repay(const Group& group, Range rows) {
    return int64_t(kRowsPerBin) * group.n_bins() <= rows.end - rows.begin;
  }

  // A stable counting sort, of at most kGradRows rows that `repay` it.
  void sort(const Bins& bins, const Group& group, int32_t g, Range rows) {
    memset(start, 0, sizeof start);
    bins.each_row(g, rows, [&](int64_t, int32_t bin) { ++start[bin + 2]; });
    for (int32_t bin = 2; bin <= group.n_bins(); ++bin) start[bin] += start[bin - 1];
    bins.each_row(g, rows, [&](int64_t i, int32_t bin) { row[start[bin + 1]++] = uint16_t(i); });
  }
};

}  // namespace deeptlf::cpu::DEEPTLF_ISA
