// A register-blocked product for operands that are already in cache. Elements of A are broadcast
// from where they lie, so parameters need no packing; rows of B are read as whole vectors.
#pragma once

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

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
};

template <int M, int V, class T>
DEEPTLF_INLINE void multiply_block(const Product<T>& p, int64_t m, int64_t n) {
  constexpr int W = kLanes<T>;
  Vec<T> sum[M][V];
  DEEPTLF_UNROLL
  for (int i = 0; i < M * V; ++i) sum[i / V][i % V] = Vec<T>{};
  const T *a = p.a + m * p.a_m_stride, *b = p.b + n;
  int64_t k = p.k;
  do {
    Vec<T> row[V];
    DEEPTLF_UNROLL
    for (int v = 0; v < V; ++v) row[v] = load(b + v * W);
    DEEPTLF_UNROLL
    for (int i = 0; i < M; ++i) {
      const Vec<T> element = splat(a[i * p.a_m_stride]);
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) sum[i][v] += element * row[v];
    }
    a += p.a_k_stride, b += p.b_stride;
  } while (--k);

  T* c = p.c + m * p.c_stride + n;
  const int64_t tail = p.n - n - (V - 1) * W;
  auto each = [&](auto act) DEEPTLF_INLINE_LAMBDA {
    DEEPTLF_UNROLL
    for (int i = 0; i < M * V; ++i) {
      act(sum[i / V][i % V], c + i / V * p.c_stride + i % V * W, i % V == V - 1 ? tail : W);
    }
  };
  // All loads come first: one that overlaps a masked store would wait for it to retire.
  if (p.accumulate) {
    each([](Vec<T>& s, T* at, int64_t count) DEEPTLF_INLINE_LAMBDA { s += load(at, count); });
  }
  each([](Vec<T>& s, T* at, int64_t count) DEEPTLF_INLINE_LAMBDA { store(at, s, count); });
}

template <int V, class T>
__attribute__((noinline)) void multiply_columns(const Product<T> p, int64_t n) {
  constexpr int M = V == 1 ? 8 : 6;
  int64_t m = 0;
  for (; m + M <= p.m; m += M) multiply_block<M, V>(p, m, n);
  if (m + 4 <= p.m) multiply_block<4, V>(p, m, n), m += 4;
  if (m + 2 <= p.m) multiply_block<2, V>(p, m, n), m += 2;
  if (m < p.m) multiply_block<1, V>(p, m, n);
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
