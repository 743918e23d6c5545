// All that the kernels and launchers use of CUDA's runtime. The tests put a host version of this
// file first on the include path, and so run the other files unchanged on CPU threads.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace deeptlf::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("deeptlf: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInsufficientDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    message +=
        ". The kernels need a GPU of compute capability 7.5 or newer that TORCH_CUDA_ARCH_LIST "
        "covered, and a driver as new as the nvcc that built them. Reinstall deeptlf_kernels to "
        "suit, or with DEEPTLF_CUDA=0 to run in plain PyTorch";
  }
  throw std::runtime_error(message);
}

struct Limits {
  int multiprocessors, shared_bytes;
};

inline Limits device_limits() {
  int device;
  Limits limits;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  return limits;
}

template <class... Args>
void launch(void (*kernel)(Args...), dim3 grid, int threads, int64_t shared_bytes, Stream stream,
            Args... args) {
  // Always the device's whole allowance, so that concurrent callers cannot lower each other's.
  if (shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_limits().shared_bytes));
  }
  kernel<<<grid, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError());
}

inline void fill_zero(void* data, int64_t bytes, Stream stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

__device__ inline int32_t* shared_memory() {
  extern __shared__ __align__(16) int32_t memory[];
  return memory;
}

// Reads two words that no thread writes, if `wanted`. Given an `if`, the compiler would branch
// around the work for the address as well, and independent loads would no longer overlap.
__device__ inline void read_if(uint32_t wanted, const void* from, int32_t& first,
                               uint32_t& second) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%3]; }"
      : "+r"(first), "+r"(second)
      : "r"(wanted), "l"(__cvta_generic_to_global(from)));
}

// Two special-function instructions, each good to two ulps. It reaches exactly 0 and 1.
__device__ inline float sigmoid(float logit) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(logit * -1.442695041f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

__device__ inline double sigmoid(double logit) { return 1 / (1 + exp(-logit)); }

}  // namespace deeptlf::cuda
