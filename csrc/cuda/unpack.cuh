// The output is one flat array, and a thread writes 16 aligned bytes of it, so stores are full
// width whatever the number of nodes. Only packs that cross the end of a row go bit by bit.
#pragma once

#include "cuda/common.cuh"

namespace deeptlf::cuda {

// T is the unsigned type as wide as the output's.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) unpack_bits(const UnpackParams p) {
  constexpr int N = 16 / sizeof(T);
  const int64_t total = p.words.rows * p.n_nodes, step = item_step() * N;
  const int64_t row_step = step / p.n_nodes, node_step = step % p.n_nodes;
  T* out = static_cast<T*>(p.out);
  int64_t at = first_item() * N, row = at / p.n_nodes, node = at % p.n_nodes;
  for (; at < total; at += step) {
    if (node + N <= p.n_nodes) {
      const uint64_t low = *p.words.at<uint32_t>(row, node >> 5);
      const uint64_t high = *p.words.at<uint32_t>(row, (node + N - 1) >> 5);
      const uint32_t bits = (high << 32 | low) >> (node & 31);
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack.v[i] = bits >> i & 1 ? T(p.one) : T(0);
      pack.write(out + at);
    } else {
#pragma unroll 1
      for (int64_t i = at, r = row, n = node; i < lesser(at + N, total); ++i) {
        out[i] = *p.words.at<uint32_t>(r, n >> 5) >> (n & 31) & 1 ? T(p.one) : T(0);
        if (++n == p.n_nodes) n = 0, ++r;
      }
    }
    row += row_step, node += node_step;
    if (node >= p.n_nodes) node -= p.n_nodes, ++row;
  }
}

}  // namespace deeptlf::cuda
