// The commonest inverse links. In NumPy, each would cost one row as much as its trees do.
#include <algorithm>
#include <cmath>
#include <vector>

#include "python/arrays.h"

namespace deeptlf {
namespace {

// Calls change(first, last) on each row of a copy of `margin[..., outputs]`.
template <class F>
py::array each_row(const py::array& margin, const F& change) {
  auto typed = [&]<class T>(T) -> py::array {
    using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
    const Array from =
        Array::check_(margin) ? py::reinterpret_borrow<Array>(margin) : Array(margin);
    py::array_t<T> result(std::vector(from.shape(), from.shape() + from.ndim()));
    const py::ssize_t width = from.ndim() ? from.shape(from.ndim() - 1) : 1;
    T* row = result.mutable_data();
    std::copy_n(from.data(), from.size(), row);
    for (T* end = row + from.size(); row < end; row += width) change(row, row + width);
    return result;
  };
  return py::array_t<float>::check_(margin) ? typed(0.0f) : typed(0.0);
}

}  // namespace

void add_links(py::module_& module) {
  module.def("exp", [](const py::array& margin) {
    return each_row(margin, [](auto* value, auto* end) {
      for (; value < end; ++value) *value = std::exp(*value);
    });
  });
  module.def("logistic", [](const py::array& margin) {
    return each_row(margin, [](auto* value, auto* end) {
      for (; value < end; ++value) *value = 1 / (1 + std::exp(-*value));
    });
  });
  module.def("softmax", [](const py::array& margin) {
    return each_row(margin, [](auto* first, auto* end) {
      const auto top = *std::max_element(first, end);
      double sum = 0;
      for (auto* value = first; value < end; ++value) sum += * value = std::exp(*value - top);
      for (auto* value = first; value < end; ++value) *value /= sum;
    });
  });
}

}  // namespace deeptlf
