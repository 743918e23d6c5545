// Vectors of the width that this compilation targets, in GCC's portable notation. Intrinsics appear
// only where that notation has no word for an instruction.
#pragma once

#include <bit>
#include <type_traits>
#include <utility>

#include "core/views.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DEEPTLF_UNROLL _Pragma("GCC unroll 32")
#define DEEPTLF_INLINE_LAMBDA __attribute__((always_inline))

namespace deeptlf::cpu::DEEPTLF_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(alignof(T)), may_alias));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class T>
using IntOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
DEEPTLF_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
DEEPTLF_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, kLanes<T>>::unaligned*>(from);
}

template <class T>
DEEPTLF_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T, kLanes<T>>::unaligned*>(to) = value;
}

template <class T>
DEEPTLF_INLINE Vec<IntOf<T>> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<IntOf<T>>{I...};
  }(std::make_integer_sequence<int, kLanes<T>>());
}

// The first `n` elements and zeros after them. Any n will do, and no other memory is touched.
template <class T>
DEEPTLF_INLINE Vec<T> load(const T* from, int64_t n) {
  if (n >= kLanes<T>) return load(from);
  const int parts = int(greater<int64_t>(n, 0)) * (sizeof(T) / 4);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_ps((1 << parts) - 1, from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps((const float*)from, __m256i(lane_numbers<float>() < parts)));
#elif defined(__aarch64__)
  // NEON has no masked load, and a call to memcpy would cost every vector that is in a register.
  uint64_t pair = 0;
  uint32_t last = 0;
  if (parts & 2) memcpy(&pair, from, 8);
  if (parts & 1) memcpy(&last, from + parts - 1, 4);
  return Vec<T>(parts & 2 ? uint64x2_t{pair, last} : uint64x2_t{last, 0});
#else
  Vec<T> value{};
  memcpy(&value, from, 4 * parts);
  return value;
#endif
}

template <class T>
DEEPTLF_INLINE void store(T* to, Vec<T> value, int64_t n) {
  if (n >= kLanes<T>) return store(to, value);
  const int parts = int(greater<int64_t>(n, 0)) * (sizeof(T) / 4);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << parts) - 1, __m512(value));
#elif defined(__AVX2__)
  _mm256_maskstore_ps((float*)to, __m256i(lane_numbers<float>() < parts), __m256(value));
#elif defined(__aarch64__)
  const uint64_t pair = uint64x2_t(value)[0];
  const uint32_t last = parts & 2 ? uint32x4_t(value)[2] : uint32_t(pair);
  if (parts & 2) memcpy(to, &pair, 8);
  if (parts & 1) memcpy(to + parts - 1, &last, 4);
#else
  memcpy(to, &value, 4 * parts);
#endif
}

// Lane i is lane Pick(i) of a and b laid end to end.
template <class T, auto Pick>
DEEPTLF_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) DEEPTLF_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(I)...);
#else
    return __builtin_shuffle(a, b, Vec<IntOf<T>>{Pick(I)...});
#endif
  }(std::make_integer_sequence<int, kLanes<T>>());
}

// The longest table in which `pick` beats a load for each lane.
template <class T>
#ifdef __aarch64__
constexpr int kMostPicked = sizeof(T) == 4 ? 8 * kLanes<T> : 0;
#else
constexpr int kMostPicked = kVectorBytes == 64                     ? 8 * kLanes<T>
                            : kVectorBytes == 32 && sizeof(T) == 4 ? 4 * kLanes<T>
                                                                   : 0;
#endif

// table[index], in a table of N vectors. N is a power of two, and higher bits are ignored.
template <class T, int N>
DEEPTLF_INLINE Vec<T> pick(const Vec<T>* table, Vec<IntOf<T>> index) {
#if defined(__AVX512F__)
  if constexpr (N <= 2) {
    const __m512i low = __m512i(table[0]), high = __m512i(table[N - 1]);
    return Vec<T>(sizeof(T) == 4 ? _mm512_permutex2var_epi32(low, __m512i(index), high)
                                 : _mm512_permutex2var_epi64(low, __m512i(index), high));
  } else
#elif defined(__AVX2__)
  if constexpr (N == 1) {
    static_assert(sizeof(T) == 4);
    return Vec<T>(_mm256_permutevar8x32_epi32(__m256i(table[0]), __m256i(index)));
  } else
#elif defined(__aarch64__)
  if constexpr (N <= 8) {
    static_assert(sizeof(T) == 4);
    const auto bytes = uint8x16_t((Vec<uint32_t>(index) & (4 * N - 1)) * 0x04040404 + 0x03020100);
    auto at = [&](int i) DEEPTLF_INLINE_LAMBDA { return uint8x16_t(table[i]); };
    if constexpr (N == 1) return Vec<T>(vqtbl1q_u8(at(0), bytes));
    if constexpr (N == 2) return Vec<T>(vqtbl2q_u8(uint8x16x2_t{at(0), at(1)}, bytes));
    uint8x16_t found = vqtbl4q_u8(uint8x16x4_t{at(0), at(1), at(2), at(3)}, bytes);
    if constexpr (N == 8)
      found = vqtbx4q_u8(found, uint8x16x4_t{at(4), at(5), at(6), at(7)}, bytes - 64);
    return Vec<T>(found);
  } else
#endif
  {
    constexpr int kToSign = 8 * sizeof(T) - std::bit_width(unsigned(N / 2 * kLanes<T>));
    return index << kToSign < 0 ? pick<T, N / 2>(table + N / 2, index)
                                : pick<T, N / 2>(table, index);
  }
}

// Swaps the upper `Step` lanes of each 2 * Step in `a` with the lower ones in `b`.
template <class T, int Step>
DEEPTLF_INLINE void exchange(Vec<T>& a, Vec<T>& b) {
  const Vec<T> low = shuffle<T, [](int j) { return j & Step ? kLanes<T> + j - Step : j; }>(a, b);
  b = shuffle<T, [](int j) { return j & Step ? kLanes<T> + j : j + Step; }>(a, b);
  a = low;
}

template <class T, int Step = kLanes<T> / 2>
DEEPTLF_INLINE void transpose(Vec<T> (&v)[kLanes<T>]) {
  DEEPTLF_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!(i & Step)) exchange<T, Step>(v[i], v[i + Step]);
  }
  if constexpr (Step > 1) transpose<T, Step / 2>(v);
}

// Lane i is the sum of the lanes of v[i], which is overwritten.
template <class T, int Step = kLanes<T> / 2>
DEEPTLF_INLINE Vec<T> sum_each(Vec<T> (&v)[kLanes<T>]) {
  DEEPTLF_UNROLL
  for (int i = 0; i < Step; ++i) {
    exchange<T, Step>(v[i], v[i + Step]);
    v[i] += v[i + Step];
  }
  if constexpr (Step > 1) return sum_each<T, Step / 2>(v);
  return v[0];
}

// Term k of the numerator of the Padé approximant to 2^r of this order. The denominator has the
// same terms in -r.
constexpr double pade_term(int order, int k) {
  return k ? pade_term(order, k - 1) * 0.6931471805599453 * (order - k + 1) / (2 * order - k + 1) /
                 k
           : 1;
}

// NaN passes through.
template <class T>
DEEPTLF_INLINE Vec<T> held_within(Vec<T> u, T limit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // For a constant limit, GCC would compare and blend.
  if constexpr (sizeof(T) == 4) return _mm256_max_ps(splat(-limit), _mm256_min_ps(splat(limit), u));
#endif
  u = splat(limit) < u ? splat(limit) : u;
  return splat(-limit) > u ? splat(-limit) : u;
}

// 1 / (1 + 2^u), within a few units in the last place. Saturates to exactly 0 and 1, given
// FlushDenormals. With u = n + r and 2^r a ratio of polynomials, one division does for both.
template <class T>
DEEPTLF_INLINE Vec<T> share_of_one(Vec<T> u) {
  constexpr bool single = sizeof(T) == 4;
  auto finish = [](Vec<T> r, auto times_power) DEEPTLF_INLINE_LAMBDA {
    Vec<T> even, odd;
    if constexpr (single) {  // scaled so that each part is one multiply-add
      constexpr double unit = pade_term(3, 3), b = pade_term(3, 1) / unit,
                       a = pade_term(3, 2) / unit;
      odd = r * r + T(b);
      even = odd * T(a) + T(1 / unit - a * b);
    } else {
      constexpr T c[] = {pade_term(6, 1), pade_term(6, 2), pade_term(6, 3),
                         pade_term(6, 4), pade_term(6, 5), pade_term(6, 6)};
      const Vec<T> s = r * r;
      odd = (c[4] * s + c[2]) * s + c[0];
      even = ((c[5] * s + c[3]) * s + c[1]) * s + 1;
    }
    const Vec<T> below = even - odd * r;
    return below / (below + times_power(even + odd * r));
  };
#ifdef __AVX512F__
  if constexpr (single) {  // these two take infinities and NaN as they come
    const Vec<T> r = _mm512_maskz_reduce_ps(-1, u, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return finish(
        r, [&](Vec<T> v) DEEPTLF_INLINE_LAMBDA { return _mm512_maskz_scalef_ps(-1, v, u - r); });
  }
#endif
  // Adding `rounder` leaves n in the low bits, with the bias of an exponent.
  constexpr T limit = single ? 127 : 1023, rounder = (single ? 0x1.8p23 : 0x1.8p52) + limit;
  u = held_within(u, limit);
  const Vec<T> shifted = u + rounder;
  const auto power = Vec<std::make_unsigned_t<IntOf<T>>>(shifted) << (single ? 23 : 52);
  return finish(u - (shifted - rounder),
                [&](Vec<T> v) DEEPTLF_INLINE_LAMBDA { return v * Vec<T>(power); });
}

template <class T>
constexpr T kMinusLog2E = -1.4426950408889634;

template <class T>
DEEPTLF_INLINE Vec<T> sigmoid(Vec<T> z) {
  return share_of_one<T>(z * kMinusLog2E<T>);
}

// sin(2 pi turns), within a few units in the last place of 1.
template <class T>
DEEPTLF_INLINE Vec<T> sine_of_turns(Vec<T> turns) {
  constexpr T rounder = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;
  Vec<T> r = turns - ((turns + rounder) - rounder);
  r = r > T(0.25) ? T(0.5) - r : r < T(-0.25) ? T(-0.5) - r : r;
  const Vec<T> angle = r * T(6.283185307179586), square = angle * angle;
  Vec<T> series = splat(T(1));
  DEEPTLF_UNROLL
  for (int k = sizeof(T) == 4 ? 10 : 20; k > 0; k -= 2) {
    series = 1 - square * (T(1) / (k * (k + 1))) * series;
  }
  return angle * series;
}

// Sets, for a scope, whether this thread takes denormals for zero.
template <bool Flush>
class Denormals {
#if defined(__x86_64__)
  static constexpr unsigned kFlags = 0x8040;
  const unsigned saved_ = _mm_getcsr();
  static void set(unsigned mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  const uint64_t saved_ = [] {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }();
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
  static constexpr unsigned kFlags = 0, saved_ = 0;
  static void set(unsigned) {}
#endif

 public:
  Denormals() { set(Flush ? saved_ | kFlags : saved_ & ~kFlags); }
  ~Denormals() { set(saved_); }
};

// Products of saturated gates underflow all the time, and denormals cost a hundred cycles each.
using FlushDenormals = Denormals<true>;
// For whatever decides a route, even under torch.set_flush_denormal: -1e-45 is not category 0.
using KeepDenormals = Denormals<false>;

}  // namespace deeptlf::cpu::DEEPTLF_ISA
