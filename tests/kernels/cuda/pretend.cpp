// Two pretended GPUs for the operators of csrc/torch, of which the first is the current one.
//
// The linker sends their questions to PyTorch here, and the answers put CPU tensors on a GPU. Each
// allocation, query and launch is logged with its device. No kernel runs.
#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/dispatch.h"
#include "cuda/kernels.h"

namespace {

int32_t current = 0, home;
const void* stray;
std::string events;

void note(const char* event, int64_t device) {
  events += std::string(event) + " " + std::to_string(device) + "\n";
}

// A device's current stream is its number plus one, since null is any device's default stream.
int32_t stream_of(int32_t device, void** stream) {
  return *stream = reinterpret_cast<void*>(intptr_t(device) + 1), 0;
}

void launch(void* stream) { note("launch", current), note("stream", intptr_t(stream) - 1); }
int64_t query() { return note("query", current), 16; }

}  // namespace

extern "C" {

// From now on every tensor is on `device`, but the one with this data, which is on the other.
__attribute__((visibility("default"))) void place(int32_t device, const void* other) {
  home = device, stray = other, events.clear();
}

__attribute__((visibility("default"))) const char* finish() {
  return note("current", current), events.c_str();
}

int32_t __wrap_aoti_torch_get_device_type(AtenTensorHandle, int32_t* type) {
  return *type = aoti_torch_device_type_cuda(), 0;
}

int32_t __wrap_aoti_torch_get_device_index(AtenTensorHandle tensor, int32_t* index) {
  const void* data;
  torch_get_const_data_ptr(tensor, &data);
  return *index = stray && data == stray ? 1 - home : home, 0;
}

decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;
int32_t __wrap_aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides,
                                        int32_t dtype, int32_t type, int32_t index,
                                        AtenTensorHandle* out) {
  note("allocation", type == aoti_torch_device_type_cuda() ? index : -1);
  return __real_aoti_torch_empty_strided(dim, sizes, strides, dtype, aoti_torch_device_type_cpu(),
                                         -1, out);
}

int32_t __wrap_aoti_torch_create_device_guard(int32_t index, int32_t** guard) {
  return *guard = new int32_t(std::exchange(current, index)), 0;
}

int32_t __wrap_aoti_torch_delete_device_guard(int32_t* guard) {
  return current = *guard, delete guard, 0;
}

// The operators look up one symbol.
void* __wrap_dlopen(const char*, int) { return &events; }
void* __wrap_dlsym(void*, const char*) { return reinterpret_cast<void*>(stream_of); }

}  // extern "C"

namespace deeptlf {

const cpu::Kernels& cpu::active() { throw std::runtime_error("a GPU's tensors reached the CPU"); }

void cuda::encode(const EncodeParams&, Stream s) { launch(s); }
void cuda::unpack(const UnpackParams&, Stream s) { launch(s); }
void cuda::tree_linear(const TreeLinearParams&, Stream s) { launch(s); }
void cuda::tree_linear_backward(const TreeLinearParams&, Stream s) { launch(s); }
void cuda::soft_forest(const SoftForestParams&, Stream s) { launch(s); }
void cuda::soft_forest_backward(const SoftForestParams&, Stream s) { launch(s); }
void cuda::leaf_index(const HardForestParams&, Stream s) { launch(s); }
void cuda::hard_forest(const HardForestParams&, Stream s) { launch(s); }
void cuda::hard_forest_backward(const HardForestParams&, Stream s) { launch(s); }
void cuda::tree_shap(const TreeShapParams&, Stream s) { launch(s); }

int64_t cuda::soft_forest_workspace(const SoftForestParams&, bool) { return query(); }
int64_t cuda::hard_forest_workspace(const HardForestParams&) { return query(); }
int64_t cuda::tree_shap_workspace(const TreeShapParams&) { return query(); }

}  // namespace deeptlf
