// The node rule, shared by the CPU and CUDA kernels. deeptlf_runtime/plan.py builds these
// arrays and defines groups, cuts, bins, slots and entries.
#pragma once

#include "core/views.h"

namespace deeptlf {

enum Kind : int32_t { kNumeric, kZeroMissing, kFloor, kTrunc, kExact };
constexpr float kZeroBand = 1e-35f;
constexpr int32_t kMissingBin = 0, kBaseBin = 1, kFirstCutBin = 2;

struct Group {
  int32_t feature, kind, first_cut, n_cuts;
  int32_t first_bin;

  DEEPTLF_INLINE bool categorical() const { return kind >= kFloor; }
  DEEPTLF_INLINE int32_t n_bins() const { return kFirstCutBin + n_cuts; }
};

struct Entry {
  int32_t node;
  bool subtract;
};

// The sizes are trusted and agree with each other. The contents are not: accessors bound them.
struct ForestView {
  const int32_t *groups, *slots, *tests, *sets, *entry_start, *entries;
  const int64_t* cuts;
  const float* missing;  // or null
  int32_t n_nodes, n_features, n_groups, n_cuts, n_slots, n_set_words, n_entries;
  bool keeps_float64;

  DEEPTLF_INLINE int32_t n_words() const { return (n_nodes + 31) / 32; }
  DEEPTLF_INLINE int32_t n_bins() const { return n_cuts + kFirstCutBin * n_groups; }

  DEEPTLF_INLINE Group group(uint32_t index) const {
    const int32_t g = bounded(index, n_groups - 1);
    const int32_t* record = groups + 4 * int64_t(g);
    const int32_t first = bounded(record[2], n_cuts);
    return {bounded(record[0], n_features - 1), record[1], first,
            bounded(record[3], n_cuts - first), first + kFirstCutBin * g};
  }

  DEEPTLF_INLINE int32_t first_entry(int32_t bin) const {
    return bounded(entry_start[bin], n_entries);
  }

  DEEPTLF_INLINE Entry entry(int32_t index) const {
    const int32_t value = entries[index];
    return {bounded(value < 0 ? ~value : value, n_nodes - 1), value < 0};
  }

  // Whether x is compared unrounded, in which case slots hold bins instead of float32 keys.
  DEEPTLF_INLINE bool wide(const Matrix& x) const {
    return keeps_float64 && x.dtype == Dtype::kFloat64;
  }

  DEEPTLF_INLINE const int32_t* limits(const Matrix& x) const {
    return tests + (wide(x) ? 2 : 1) * 32 * int64_t(n_words());
  }

  DEEPTLF_INLINE uint32_t in_set(uint32_t start, uint32_t bin) const {
    return uint32_t(sets[bounded(start + bin / 32, n_set_words - 1)]) >> bin % 32 & 1;
  }
};

// Integers in the order of the floats, with both zeros at 0.
DEEPTLF_INLINE int32_t key_of(float value) {
  const int32_t bits = bit_cast<int32_t>(value);
  return bits < 0 ? INT32_MIN - bits : bits;
}

DEEPTLF_INLINE int64_t key_of(double value) {
  const int64_t bits = bit_cast<int64_t>(value);
  return bits < 0 ? INT64_MIN - bits : bits;
}

DEEPTLF_INLINE int32_t missing_key(int32_t slot) { return slot & 1 ? INT32_MAX : INT32_MIN; }

template <class T>
DEEPTLF_INLINE bool is_missing(const ForestView& forest, const Group& group, T value) {
  return value != value || (forest.missing && float(value) == *forest.missing) ||
         (group.kind == kZeroMissing && value >= -kZeroBand && value <= kZeroBand);
}

DEEPTLF_INLINE double category_of(int32_t kind, double value) {
  if (kind == kExact || !(value > -0x1p52 && value < 0x1p52)) return value;
  const double whole = double(int64_t(value));
  return kind == kFloor && whole > value ? whole - 1 : whole;
}

// The bins of N rows from `row` on, the last row of x standing in for any past it. The N searches
// advance together, which hides their latency.
template <int N>
DEEPTLF_INLINE void find_bins(const ForestView& forest, const Group& group, const Matrix& x,
                              int64_t row, int32_t* bins) {
  int64_t keys[N];
  bool gaps[N];
  for (int i = 0; i < N; ++i) {
    const int64_t r = lesser(row + i, x.rows - 1);
    const double value =
        forest.wide(x) ? *x.at<double>(r, group.feature) : x.read<float>(r, group.feature);
    gaps[i] = is_missing(forest, group, value);
    keys[i] = key_of(group.categorical() ? category_of(group.kind, value) : value);
  }
  const int64_t* cuts = forest.cuts + group.first_cut;
  int64_t last[N] = {};  // the last cut that is not above the key, or else 0
  for (int64_t length = group.n_cuts; length > 1; length -= length / 2) {
    for (int i = 0; i < N; ++i) {
      const int64_t middle = last[i] + length / 2;
      last[i] = cuts[middle] <= keys[i] ? middle : last[i];
    }
  }
  for (int i = 0; i < N; ++i) {
    const int64_t cut = group.n_cuts ? cuts[last[i]] : INT64_MAX;
    const bool found = (cut == keys[i]) | ((cut < keys[i]) & !group.categorical());
    bins[i] = gaps[i] ? kMissingBin : kBaseBin + found * int32_t(1 + last[i]);
  }
}

// What N rows hold in a slot: the values that `tests` compares with its limits or looks up in sets.
template <int N>
DEEPTLF_INLINE void fill_slot(const ForestView& forest, int32_t slot, const Group& group,
                              const Matrix& x, int64_t row, int32_t* out) {
  if (group.categorical() || forest.wide(x)) {
    find_bins<N>(forest, group, x, row, out);
    for (int i = 0; i < N; ++i) {
      if (out[i] == kMissingBin && !group.categorical()) out[i] = missing_key(slot);
    }
  } else {
    for (int i = 0; i < N; ++i) {
      const float value = x.read<float>(lesser(row + i, x.rows - 1), group.feature);
      out[i] = is_missing(forest, group, value) ? missing_key(slot) : key_of(value);
    }
  }
}

}  // namespace deeptlf
