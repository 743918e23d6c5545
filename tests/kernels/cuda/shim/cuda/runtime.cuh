// Stands in for csrc/cuda/runtime.cuh, so that the real launchers and kernels run on the host.
#pragma once

#include <atomic>
#include <cmath>
#include <initializer_list>

#include "cuda/kernels.h"

// The two builds take the two sides of each test of the architecture.
#ifdef THREAD_SANITIZER
#define __CUDA_ARCH__ 750
#else
#define __CUDA_ARCH__ 900
#endif
#define __global__
#define __device__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace deeptlf::cuda {

struct Limits {
  int multiprocessors, shared_bytes;
};

namespace host {

extern Limits limits;
extern unsigned max_blocks;  // along x: kernels stride over their work, so they must not mind
extern bool reversed;  // whether blocks and threads take their turns from the last to the first

// Calls body(context) as every thread of the grid. `kernel` is for the record.
void run_grid(void* kernel, dim3 grid, int threads, int64_t shared_bytes, void (*body)(void*),
              void* context);

uint64_t shuffle(unsigned mask, uint64_t value, int distance);

void commit_fault(int fault, int32_t* out);

}  // namespace host

inline Limits device_limits() { return host::limits; }

template <class... Args>
void launch(void (*kernel)(Args...), dim3 grid, int threads, int64_t shared_bytes, Stream,
            Args... args) {
  auto body = [&] { kernel(args...); };
  auto call = [](void* context) { (*static_cast<decltype(body)*>(context))(); };
  host::run_grid(reinterpret_cast<void*>(kernel), grid, threads, shared_bytes, call, &body);
}

inline void fill_zero(void* data, int64_t bytes, Stream) {
  if (bytes) memset(data, 0, bytes);
}

int32_t* shared_memory();
void __syncthreads();
void __syncwarp();
uint32_t __ballot_sync(unsigned mask, bool vote);

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  const uint64_t bits = host::shuffle(mask, bit_cast<uint64_t>(double(value)), distance);
  return T(bit_cast<double>(bits));
}

template <class T>
void atomicAdd(T* to, T value) {
  std::atomic_ref(*to).fetch_add(value, std::memory_order_relaxed);
}

inline void atomicAdd(float4* to, float4 value) {
  for (auto part : {&float4::x, &float4::y, &float4::z, &float4::w})
    atomicAdd(&(to->*part), value.*part);
}

inline void read_if(uint32_t wanted, const void* from, int32_t& first, uint32_t& second) {
  if (!wanted) return;
  const uint64_t both = *static_cast<const uint64_t*>(from);
  first = int32_t(both), second = uint32_t(both >> 32);
}

template <class T>
T sigmoid(T logit) {
  return 1 / (1 + std::exp(-logit));
}

}  // namespace deeptlf::cuda
