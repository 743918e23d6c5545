// From NumPy's arrays to the kernels' views. Types and shapes are checked, and nothing is copied.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <string>

#include "core/views.h"

namespace deeptlf {

namespace py = pybind11;

// The data of a contiguous array of `count` values of type T; null if it is empty, or None.
template <class T>
const T* data_of(const char* name, const py::handle& values, int64_t count) {
  if (values.is_none()) return nullptr;
  if (!py::array_t<T, py::array::c_style>::check_(values)) {
    throw py::value_error(std::string(name) + " is not a contiguous array of the right type");
  }
  const auto array = py::reinterpret_borrow<py::array>(values);
  if (array.size() != count) throw py::value_error(std::string(name) + " has the wrong size");
  return count ? static_cast<const T*>(array.data()) : nullptr;
}

inline Dtype dtype_of(const char* name, const py::array& array) {
  if (py::array_t<float>::check_(array)) return Dtype::kFloat32;
  if (py::array_t<double>::check_(array)) return Dtype::kFloat64;
  throw py::value_error(std::string(name) + " must be float32 or float64");
}

inline Matrix matrix_of(const char* name, const py::array& x, int64_t least_columns) {
  const Dtype dtype = dtype_of(name, x);
  const int64_t size = x.itemsize();
  if (x.ndim() != 2 || x.shape(1) < least_columns || x.strides(0) % size || x.strides(1) % size) {
    throw py::value_error(std::string(name) + " must be an aligned array of shape [rows, " +
                          std::to_string(least_columns) + "]");
  }
  return {x.data(), dtype, x.shape(0), x.shape(1), x.strides(0) / size, x.strides(1) / size};
}

}  // namespace deeptlf
