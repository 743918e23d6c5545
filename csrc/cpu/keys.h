// A tile of rows as integer keys, a row to a lane: what encode and tree_linear compare.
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

}  // namespace deeptlf::cpu::DEEPTLF_ISA
