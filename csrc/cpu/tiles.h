// Most kernels put a row in each lane. These move tiles between that layout and row-major order.
#pragma once

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// tile[c * stride + r] = from[row + r, column + c]. The last vector is filled out with copies of
// the last row, so that spare lanes hold nothing stranger than the real ones.
template <class T>
void rows_to_lanes(const Matrix& from, int64_t row, int64_t rows, int64_t column, int64_t columns,
                   T* tile, int64_t stride) {
  constexpr int W = kLanes<T>;
  if (from.column_stride != 1 || columns < W / 4 + 1) {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = 0; r < round_up(rows, W); ++r) {
        tile[c * stride + r] = *from.at<T>(row + lesser(r, rows - 1), column + c);
      }
    }
    return;
  }
  const int64_t step = from.row_stride;
  int64_t r = 0;
  // Whole squares, the last of which may overlap its neighbour.
  for (; columns >= W && r + W <= rows; r += W) {
    for (int64_t next = 0; next < columns; next += W) {
      const int64_t c = lesser(next, columns - W);
      const T* source = from.at<T>(row + r, column + c);
      Vec<T> block[W];
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) block[i] = load(source + i * step);
      transpose<T>(block);
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) store(tile + (c + i) * stride + r, block[i]);
    }
  }
  for (; r < rows; r += W) {
    for (int64_t c = 0; c < columns; c += W) {
      const T* source = from.at<T>(row + r, column + c);
      Vec<T> block[W];
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) {
        block[i] = load(source, columns - c);
        if (r + i + 1 < rows) source += step;
      }
      transpose<T>(block);
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) {
        if (c + i < columns) store(tile + (c + i) * stride + r, block[i]);
      }
    }
  }
}

// to[r * row_stride + c] = tile[c * stride + r]
template <class T>
void lanes_to_rows(const T* tile, int64_t stride, int64_t rows, int64_t columns, T* to,
                   int64_t row_stride) {
  constexpr int W = kLanes<T>;
  if (columns < W / 4 + 1) {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = 0; r < rows; ++r) to[r * row_stride + c] = tile[c * stride + r];
    }
    return;
  }
  int64_t r = 0;
  // Whole squares, the last of which may overlap its neighbour: masked stores are slow.
  for (; columns >= W && r + W <= rows; r += W) {
    for (int64_t next = 0; next < columns; next += W) {
      const int64_t c = lesser(next, columns - W);
      Vec<T> block[W];
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) block[i] = load(tile + (c + i) * stride + r);
      transpose<T>(block);
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) store(to + (r + i) * row_stride + c, block[i]);
    }
  }
  for (; r < rows; r += W) {
    for (int64_t c = 0; c < columns; c += W) {
      Vec<T> block[W];
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) block[i] = load(tile + lesser(c + i, columns - 1) * stride + r);
      transpose<T>(block);
      DEEPTLF_UNROLL
      for (int i = 0; i < W; ++i) {
        if (r + i < rows) store(to + (r + i) * row_stride + c, block[i], columns - c);
      }
    }
  }
}

// tile[r * width + c] = scale * from[row + r, column + c], and zero from `columns` up to `width`,
// which is a whole number of vectors.
template <class T>
void pad_rows(const Matrix& from, int64_t row, int64_t rows, int64_t column, int64_t columns,
              T scale, T* tile, int64_t width) {
  for (int64_t r = 0; r < rows; ++r, tile += width) {
    const T* source = from.at<T>(row + r, column);
    if (from.column_stride == 1) {
      for (int64_t c = 0; c < width; c += kLanes<T>) {
        store(tile + c, scale * load(source + c, columns - c));
      }
    } else if (from.column_stride == 0) {  // as in the gradient of a sum
      for (int64_t c = 0; c < width; c += kLanes<T>) {
        const auto inside = lane_numbers<T>() < IntOf<T>(columns - c);
        store(tile + c, inside ? splat(scale * *source) : Vec<T>{});
      }
    } else {
      for (int64_t c = 0; c < width; ++c) {
        tile[c] = c < columns ? scale * source[c * from.column_stride] : 0;
      }
    }
  }
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
