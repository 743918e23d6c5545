// Searching sorted keys, a row to a lane. The keys are laid out as a heap, whose level of `size`
// keys starts at `size`. A level is a few vectors, so permutes stand in for gathers.
#pragma once

#include <bit>

#include "cpu/simd.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

// Writes heap[1, bit_ceil(n + 1)) from sorted(0) to sorted(n - 1).
template <class F>
void fill_heap(int32_t* heap, int64_t n, const F& sorted) {
  const int64_t span = std::bit_ceil(uint64_t(n) + 1);
  for (int64_t step = span; step > 1; step /= 2) {
    for (int64_t i = step / 2 - 1; i < span; i += step) *++heap = i < n ? sorted(i) : INT32_MAX;
  }
}

// Takes V vectors of keys down the levels of `size` keys and more, while permutes can hold them.
template <int Size, int V>
DEEPTLF_INLINE void descend(const int32_t* heap, int32_t n, const int32_t* keys,
                            Vec<int32_t> (&count)[V]) {
  constexpr int W = kLanes<int32_t>;
  if constexpr (Size <= kMostPicked<int32_t>) {
    if (Size > n) return;
    constexpr int N = ceil_div(Size, W);
    Vec<int32_t> level[N];
    DEEPTLF_UNROLL
    for (int i = 0; i < N; ++i) level[i] = load(heap + Size + i * W);
    DEEPTLF_UNROLL
    for (int v = 0; v < V; ++v) {
      count[v] += count[v] - (load(keys + v * W) > pick<int32_t, N>(level, count[v]));
    }
    descend<2 * Size>(heap, n, keys, count);
  } else {
    for (int64_t size = Size; size <= n; size *= 2) {
      DEEPTLF_UNROLL
      for (int v = 0; v < V; ++v) {
        Vec<int32_t> found;
        for (int i = 0; i < W; ++i) found[i] = heap[size + count[v][i]];
        count[v] += count[v] - (load(keys + v * W) > found);
      }
    }
  }
}

// How many of the heap's `n` keys lie below each of `keys`. It may read a vector past the heap.
template <int V>
DEEPTLF_INLINE void count_below(const int32_t* heap, int32_t n, const int32_t* keys,
                                Vec<int32_t> (&count)[V]) {
  DEEPTLF_UNROLL
  for (int v = 0; v < V; ++v) count[v] = Vec<int32_t>{};
  descend<1>(heap, n, keys, count);
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
