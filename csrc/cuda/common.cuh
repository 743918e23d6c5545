#pragma once

#include "cuda/runtime.cuh"

namespace deeptlf::cuda {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// Code for a T4 needs more registers, so the largest kernels keep one block fewer on a processor.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
[[maybe_unused]] constexpr bool kTuring = true;
#else
[[maybe_unused]] constexpr bool kTuring = false;
#endif

// N values that move in one load or store.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T v[N];

  static __device__ Pack read(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ void write(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
};

// Every kernel strides over its work, so a grid may be smaller than the work.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
  return unsigned(lesser<int64_t>(ceil_div(items, per_block), 1 << 20));
}

__device__ inline int64_t first_item() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }
__device__ inline int64_t item_step() { return int64_t(gridDim.x) * kThreads; }

}  // namespace deeptlf::cuda
