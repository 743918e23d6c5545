// A tile of rows as integer keys, a row to a lane: what the hard tests compare.
#pragma once

#include "core/forest.h"
#include "cpu/tiles.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

using Ints = Vec<int32_t>;

// fill_slot's numeric case, on vectors. It is quickest when features are asked for in order.
template <int Tile>
class NumericKeys {
  static constexpr int W = kLanes<float>;

 public:
  NumericKeys(const ForestView& forest, const Matrix& x, int64_t row, int64_t rows)
      : missing_(forest.missing), x_(x), row_(row), rows_(rows) {}

  // Fills whole vectors, as far as there are rows. A missing value gets `gap_key`.
  DEEPTLF_INLINE void fill(const Group& group, int32_t gap_key, int32_t* keys) {
    const float* values = column(group.feature);
    const Ints gap = splat(gap_key);
    for (int r = 0; r < rows_; r += W) {
      const Vec<float> value = load(values + r);
      const Ints bits = Ints(value), magnitude = bits & INT32_MAX;
      Ints key = bits < 0 ? -magnitude : magnitude;
      if (missing_) key = value == *missing_ ? gap : key;
      if (group.kind == kZeroMissing) key = magnitude <= key_of(kZeroBand) ? gap : key;
      store(keys + r, magnitude > key_of(__builtin_inff()) ? gap : key);
    }
  }

 private:
  DEEPTLF_INLINE const float* column(int64_t feature) {
    if (x_.dtype != Dtype::kFloat32) {
      for (int r = 0; r < round_up(rows_, W); ++r) {
        block_[r] = x_.read<float>(row_ + lesser<int64_t>(r, rows_ - 1), feature);
      }
      return block_;
    }
    if (x_.row_stride == 1 && rows_ % W == 0) return x_.at<float>(row_, feature);
    if (feature < first_ || feature >= first_ + W) {
      first_ = feature;
      rows_to_lanes(x_, row_, rows_, first_, lesser<int64_t>(W, x_.columns - first_), block_, Tile);
    }
    return block_ + (feature - first_) * Tile;
  }

  const float* const missing_;
  const Matrix x_;
  const int64_t row_, rows_;
  int64_t first_ = -W;
  alignas(64) float block_[W * Tile];  // the W columns from first_ on
};

// keys[slot * stride + r], in whole vectors as far as there are rows, and at most a Tile.
template <int Tile>
void fill_slots(const ForestView forest, const Matrix x, int64_t row, int64_t rows, int32_t* keys,
                int64_t stride) {
  constexpr int W = kLanes<int32_t>;
  NumericKeys<Tile> numeric(forest, x, row, rows);
  for (int32_t s = 0; s < forest.n_slots; ++s, keys += stride) {
    const int32_t slot = forest.slots[s];
    const Group group = forest.group(slot >> 1);
    if (group.categorical() || forest.wide(x)) {
      for (int r = 0; r < rows; r += W) fill_slot<W>(forest, slot, group, x, row + r, keys + r);
    } else {
      numeric.fill(group, missing_key(slot), keys);
    }
  }
}

// ForestView::in_set on a vector, as -1 or 0.
DEEPTLF_INLINE Ints in_set(const ForestView& forest, uint32_t start, Ints bin) {
  using Unsigned = Vec<uint32_t>;
  const Unsigned wanted = start + (Unsigned(bin) >> 5),
                 last = splat<uint32_t>(forest.n_set_words - 1);
  const Unsigned index = wanted < last ? wanted : last;
#if defined(__AVX512F__)
  const Ints word =
      Ints(_mm512_mask_i32gather_epi32(__m512i{}, -1, __m512i(index), forest.sets, 4));
#else
  Ints word;
  for (int i = 0; i < kLanes<int32_t>; ++i) word[i] = forest.sets[index[i]];
#endif
  return -((word >> (bin & 31)) & 1);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
