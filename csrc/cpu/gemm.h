// A register-blocked product for operands that are already in cache. Elements of A are broadcast
// from where they lie, so parameters need no packing; rows of B are read as whole vectors.
#pragma once

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// Holds a pointer in a register as it is. GCC would work it out again at each use, or keep one for
// each vector near it, on the stack.
template <class T>
DEEPTLF_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// C[m, n] (+)= sum over k of A[m, k] B[k, n]. B's rows are padded to whole vectors; C's need not
// be.
template <class T>
struct Product {
  int64_t m, n, k;
  const T* a;
  int64_t a_m_stride, a_k_stride;
  const T* b;
  int64_t b_stride;
  T* c;
  int64_t c_stride;
  bool accumulate;
  const T* bias = nullptr;  // a first term for each row of C
};

// A last vector that would run past C's row is moved back over its neighbour, since masked stores
// are slow. Both then hold the same sums in the lanes that they share.
template <int M, int V, class T>
DEEPTLF_INLINE void multiply_block(const Product<T>& p, int64_t m, int64_t n) {
  constexpr int W = kLanes<T>;
  const int64_t last = V == 1 ? 0 : lesser<int64_t>((V - 1) * W, p.n - n - W);
  Vec<T> sum[M][V];
  const T *a = p.a + m * p.a_m_stride, *b = p.b + n;
  DEEPTLF_UNROLL
  for (int i = 0; i < M * V; ++i) sum[i / V][i % V] = p.bias ? splat(p.bias[m + i / V]) : Vec<T>{};
  int64_t k = p.k;
  do {
    Vec<T> row[V];
    DEEPTLF_UNROLL
    for (int v = 0; v < V; ++v) row[v] = load(b + (v == V - 1 ? last : v * W));
    DEEPTLF_UNROLL
    for (int i = 0; i < M; ++i) {
      const Vec<T> element = splat(a[i * p.a_m_stride]);
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) sum[i][v] += element * row[v];
    }
    a += p.a_k_stride, b += p.b_stride;
  } while (--k);

  const int64_t count = V == 1 ? p.n - n : W;
  auto each = [&](auto act) DEEPTLF_INLINE_LAMBDA {
    T* c = p.c + m * p.c_stride + n;
    DEEPTLF_UNROLL
    for (int i = 0; i < M; ++i, c = opaque(c + p.c_stride)) {
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) act(sum[i][v], c + (v == V - 1 ? last : v * W));
    }
  };
  // All loads come first: none may see the store of a neighbour, or wait for a masked one.
  if (p.accumulate) each([&](Vec<T>& s, T* at) DEEPTLF_INLINE_LAMBDA { s += load(at, count); });
  each([&](Vec<T>& s, T* at) DEEPTLF_INLINE_LAMBDA { store(at, s, count); });
}

// The rows from m on, in `blocks` nearly equal blocks: a short one would wait for its own sums.
template <int M, int V, class T>
__attribute__((noinline)) void multiply_rows(const Product<T>& shared, int64_t m, int64_t n,
                                             int64_t blocks) {
  const Product<T> p = shared;  // a copy that no store can alias
  for (; p.m - m > (M - 1) * blocks; m += M, --blocks) multiply_block<M, V>(p, m, n);
  if constexpr (M > 1) {
    if (blocks) multiply_rows<M - 1, V>(shared, m, n, blocks);
  }
}

template <int V, class T>
DEEPTLF_INLINE void multiply_columns(const Product<T>& p, int64_t n) {
  constexpr int M = V == 1 ? 8 : 6;
  // With AVX2 a short product runs best on eight sums, whose stores then hide behind the next
  // block.
  const bool low = kVectorBytes == 32 && V == 2 && p.k <= 32;
  multiply_rows<M, V>(p, 0, n, greater(ceil_div(p.m, M), low * (p.m / 4)));
}

// k must be positive.
template <class T>
void multiply(const Product<T>& p) {
  constexpr int W = kLanes<T>, kWidest = kRegisters / 8;
  for (int64_t n = 0; n < p.n; n += kWidest * W) {
    const int64_t vectors = ceil_div(p.n - n, W);
    if (vectors == 1) {
      multiply_columns<1>(p, n);
    } else if (vectors == 2 || kWidest == 2) {
      multiply_columns<2>(p, n);
    } else if constexpr (kWidest == 4) {
      vectors == 3 ? multiply_columns<3>(p, n) : multiply_columns<4>(p, n);
    }
  }
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
