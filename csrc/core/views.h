// Plain views of tensors, for kernels that know nothing of torch.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined, so that the linker never picks a copy built for another instruction set.
#ifdef __CUDACC__
#define DEEPTLF_INLINE __host__ __device__ __forceinline__
#else
#define DEEPTLF_INLINE inline __attribute__((always_inline))
#endif

namespace deeptlf {

template <class To, class From>
DEEPTLF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DEEPTLF_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DEEPTLF_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

DEEPTLF_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
DEEPTLF_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// An index read from a tensor, held to [0, last]. Anyone can forge a forest.
DEEPTLF_INLINE int32_t bounded(uint32_t index, int32_t last) {
  return lesser(index, uint32_t(last));
}

DEEPTLF_INLINE float widen_half(uint16_t half) {
  const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7fff;
  const uint32_t bits = rest < 0x400    ? bit_cast<uint32_t>(float(rest) * 0x1p-24f)
                        : rest < 0x7c00 ? (rest << 13) + (112u << 23)
                                        : (rest << 13) | 0x7f800000;
  return bit_cast<float>(sign | bits);
}

enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16 };

// Any strides, counted in elements.
struct Matrix {
  const void* data;
  Dtype dtype;
  int64_t rows, columns, row_stride, column_stride;

  DEEPTLF_INLINE Matrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }

  template <class T>
  DEEPTLF_INLINE const T* at(int64_t row, int64_t column) const {
    return static_cast<const T*>(data) + row * row_stride + column * column_stride;
  }

  template <class T>
  DEEPTLF_INLINE T read(int64_t row, int64_t column) const {
    if (dtype == Dtype::kFloat32) return *at<float>(row, column);
    if (dtype == Dtype::kFloat64) return T(*at<double>(row, column));
    const uint16_t bits = *at<uint16_t>(row, column);
    return dtype == Dtype::kFloat16 ? widen_half(bits) : bit_cast<float>(uint32_t(bits) << 16);
  }
};

}  // namespace deeptlf
