// Runs a kernel on PyTorch's threads or on its current stream.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/accelerator.h>

#include "cpu/dispatch.h"
#include "cpu/threads.h"
#include "cuda/kernels.h"
#include "torch/tensors.h"

namespace deeptlf {

using torch::stable::accelerator::DeviceGuard;

// In a forked child, OpenMP would wait for good for threads that stayed with the parent.
inline bool forked = (pthread_atfork(nullptr, nullptr, [] { forked = true; }), false);

template <class Params>
void run_on_cpu(cpu::Kernel<Params>* kernel, const Params& params) {
  if (forked) return kernel(params, cpu::own_threads(torch::stable::get_num_threads()));
  auto run = [](int64_t n, void (*task)(int64_t, const void*), const void* context) {
    torch::stable::parallel_for(0, n, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) task(i, context);
    });
  };
  kernel(params, {torch::stable::get_num_threads(), run});
}

// Looked up late, so that one binary loads beside both CPU and CUDA builds of PyTorch.
inline cuda::Stream current_stream(int32_t device) {
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) fail("this build of PyTorch has no CUDA streams");
    return reinterpret_cast<int32_t (*)(int32_t, void**)>(symbol);
  }();
  cuda::Stream stream;
  if (get(device, &stream)) fail("cannot get the current stream of cuda:", device);
  return stream;
}

template <class Params>
void run_on_cuda(void (*launcher)(const Params&, cuda::Stream), const Params& params,
                 const Tensor& x) {
  const DeviceGuard guard(x.get_device_index());
  launcher(params, current_stream(x.get_device_index()));
}

// With a workspace, whose size may depend on the device. PyTorch frees it in the stream's order.
template <class Params, class Size>
void run_on_cuda(void (*launcher)(const Params&, cuda::Stream), Params params, const Tensor& x,
                 Size size) {
  const DeviceGuard guard(x.get_device_index());
  const Tensor workspace = allocate(x, {size(params)}, ScalarType::Byte);
  params.workspace = workspace.mutable_data_ptr();
  launcher(params, current_stream(x.get_device_index()));
}

// Runs the kernel of this name on the device of `x`. A last argument sizes a GPU's workspace.
#if DEEPTLF_CUDA
#define DEEPTLF_RUN(name, params, x, ...)                                      \
  (x.is_cuda() ? run_on_cuda(cuda::name, params, x __VA_OPT__(, ) __VA_ARGS__) \
               : run_on_cpu(cpu::active().name, params))
#else
#define DEEPTLF_RUN(name, params, x, ...) run_on_cpu(cpu::active().name, params)
#endif

}  // namespace deeptlf
