// Mistakes that the host shim must catch. test_shim.py has their order.
#include "cuda/common.cuh"

namespace deeptlf::cuda {

__global__ void faulty(int fault, int32_t* out) {
  int32_t* memory = shared_memory();
  const int t = threadIdx.x;
  memory[t] = t;
  if (fault == 1) __syncwarp();
  if (fault != 1 && (fault != 2 || t > 0)) __syncthreads();
  int32_t value = memory[fault == 3 ? t + 1 : (t + 32) % kThreads];
  if (fault == 4) value = Pack<int32_t, 4>::read(memory + 1).v[0];
  out[(fault == 5 ? 0 : blockIdx.x) * kThreads + t] = value;
}

void host::commit_fault(int fault, int32_t* out) {
  launch(faulty, 2, kThreads, kThreads * sizeof(int32_t), nullptr, fault, out);
}

}  // namespace deeptlf::cuda
