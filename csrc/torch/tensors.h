// From tensors to the kernels' views, through PyTorch's stable ABI alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "core/views.h"

namespace deeptlf {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::initializer_list<int64_t>;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string device_name(const Tensor& t) {
  return t.is_cuda() ? "cuda:" + std::to_string(t.get_device_index())
                     : (t.is_cpu() ? "cpu" : "another device");
}

inline std::string describe(const Tensor& t) {
  std::string text = std::string(torch::headeronly::toString(t.scalar_type())) + " [";
  for (int64_t d = 0; d < t.dim(); ++d) text += (d ? ", " : "") + std::to_string(t.size(d));
  return text + "]";
}

inline void check_device(const char* name, const Tensor& t, const Tensor& x) {
  if (x.is_cpu() ? !t.is_cpu() : !t.is_cuda() || t.get_device_index() != x.get_device_index()) {
    fail(name, " is on ", device_name(t), ", but x is on ", device_name(x));
  }
}

// For the private operators, whose callers have made the checks with the fuller messages.
inline void check(const char* name, const Tensor& t, Shape shape, ScalarType type,
                  const Tensor& x) {
  check_device(name, t, x);
  if (t.scalar_type() != type || !t.sizes().equals(shape))
    fail("unexpected ", name, ": ", describe(t));
}

inline Dtype dtype_of(const char* name, const Tensor& t) {
  switch (t.scalar_type()) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    default:
      fail(name, " must be float32, float64, float16 or bfloat16, got ", describe(t));
  }
}

// The type that a kernel computes in.
inline Dtype arithmetic_dtype(const char* name, const Tensor& t) {
  if (t.element_size() < 4) fail(name, " must be float32 or float64, got ", describe(t));
  return dtype_of(name, t);
}

inline Matrix matrix_of(const char* name, const Tensor& t) {
  if (t.dim() != 2) fail(name, " must have shape [rows, features], got ", describe(t));
  return {t.const_data_ptr(), dtype_of(name, t), t.size(0), t.size(1), t.stride(0), t.stride(1)};
}

inline Tensor dense(const Tensor& t) {
  return t.is_contiguous() ? t : torch::stable::contiguous(t);
}

// The CUDA kernels load 16 bytes at once, and a slice of a larger buffer may start anywhere.
inline Tensor aligned(const Tensor& t) {
  return uintptr_t(t.const_data_ptr()) % 16 ? torch::stable::clone(t) : t;
}

// Uninitialised and contiguous, on the device of `like`. This skips the boxed dispatcher.
inline Tensor allocate(const Tensor& like, Shape shape, ScalarType type) {
  int64_t strides[3], stride = 1;
  for (int d = int(shape.size()) - 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= greater<int64_t>(shape.begin()[d], 1);
  }
  namespace abi = torch::stable::detail;
  const int32_t device =
      like.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.begin(), strides,
                               abi::to<int32_t>(abi::from(type)), device, like.get_device_index(),
                               &handle)) {
    fail("out of memory on ", device_name(like), " for a result of ", stride, " elements");
  }
  return Tensor(handle);
}

// A result of a backward kernel, of the type of `grad`. Without rows no kernel runs, and it is
// zero.
inline Tensor gradient(const Tensor& grad, Shape shape, void*& data) {
  Tensor t = allocate(grad, shape, grad.scalar_type());
  data = t.numel() ? t.mutable_data_ptr() : nullptr;
  return grad.size(0) ? t : torch::stable::zero_(t);
}

}  // namespace deeptlf
