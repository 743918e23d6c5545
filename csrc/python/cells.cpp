// Finding a column's distinct cells.
#include <cmath>
#include <unordered_map>
#include <vector>

#include "python/arrays.h"

namespace deeptlf {
namespace {

// The distinct objects in order of first use, and each row's place among them; -1 for None and
// NaN. Types are told apart: CatBoost takes 1 as a label, and refuses 1.0.
py::tuple distinct(const py::list& objects) {
  const py::ssize_t n = py::len(objects);
  py::array_t<int32_t> codes(n);
  int32_t* code = codes.mutable_data();
  py::list cells;
  py::dict places;
  for (py::ssize_t i = 0; i < n; ++i) {
    py::object cell = objects[i];
    if (cell.is_none() ||
        (PyFloat_Check(cell.ptr()) && std::isnan(PyFloat_AS_DOUBLE(cell.ptr())))) {
      code[i] = -1;
      continue;
    }
    py::object key = cell;
    if (!PyUnicode_CheckExact(cell.ptr())) key = py::make_tuple(py::type::handle_of(cell), cell);
    if (PyObject* place = PyDict_GetItemWithError(places.ptr(), key.ptr())) {
      code[i] = int32_t(PyLong_AsLong(place));
      continue;
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    places[key] = code[i] = int32_t(py::len(cells));
    cells.append(cell);
  }
  return py::make_tuple(cells, codes);
}

// The same for codes, which are negative at a gap: the first row of each, and each row's place.
py::tuple renumbered(const py::array_t<int64_t, py::array::c_style | py::array::forcecast>& from) {
  constexpr int64_t kDirect = 1 << 12;
  const int64_t n = from.size(), *old = from.data();
  py::array_t<int32_t> codes(n);
  int32_t* code = codes.mutable_data();
  std::vector<int64_t> rows;
  std::vector<int32_t> low(kDirect);  // both hold 1 + the place
  std::unordered_map<int64_t, int32_t> high;
  for (int64_t i = 0; i < n; ++i) {
    code[i] = -1;
    if (old[i] < 0) continue;
    int32_t& place = old[i] < kDirect ? low[old[i]] : high[old[i]];
    if (!place) rows.push_back(i), place = int32_t(rows.size());
    code[i] = place - 1;
  }
  return py::make_tuple(py::array_t<int64_t>(rows.size(), rows.data()), codes);
}

}  // namespace

void add_cells(py::module_& module) {
  module.def("distinct", distinct);
  module.def("renumbered", renumbered);
}

}  // namespace deeptlf
