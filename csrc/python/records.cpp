// Ordinary records, straight from their dicts. Whatever needs a decision, or an error, is left to
// deeptlf_runtime/reading, which must give the same matrix.
#include <cmath>
#include <string>

#include "core/label_hash.h"
#include "python/arrays.h"

namespace deeptlf {
namespace {

// A Python float, int or bool that a double holds exactly, or None.
bool number_of(PyObject* cell, double& value) {
  if (PyFloat_Check(cell)) return value = PyFloat_AS_DOUBLE(cell), true;
  if (cell == Py_None) return value = NAN, true;
  if (!PyLong_CheckExact(cell) && !PyBool_Check(cell)) return false;
  int overflow;
  value = double(PyLong_AsLongLongAndOverflow(cell, &overflow));
  return !overflow && std::abs(value) < 0x1p53;
}

// `codes` has each label's code and, under a type, that of an unseen label of the type.
bool code_of(PyObject* cell, PyObject* codes, double& value) {
  if (!PyUnicode_CheckExact(cell)) {
    if (!number_of(cell, value)) return false;
    if (std::isnan(value) && cell != Py_None) return true;  // None may be a label
  }
  PyObject* code = PyDict_GetItem(codes, cell);
  if (!code) code = PyDict_GetItem(codes, reinterpret_cast<PyObject*>(Py_TYPE(cell)));
  return code && number_of(code, value);
}

bool hash_of(PyObject* cell, int32_t& hash) {
  if (double whole; PyLong_CheckExact(cell) && number_of(cell, whole)) {
    return hash = label_hash(std::to_string(int64_t(whole))), true;
  }
  Py_ssize_t size;
  const char* text = PyUnicode_CheckExact(cell) ? PyUnicode_AsUTF8AndSize(cell, &size) : nullptr;
  if (!text) return PyErr_Clear(), false;
  return hash = label_hash({text, size_t(size)}), true;
}

// Fills x[columns, records] and hashes[labelled, records], and says whether it could. A column has
// a key, or None if it is not needed, and a way: None for a number, a dict of codes, True for a
// label to hash, or False for a cell that is not read.
template <class T>
bool read_as(const py::list& records, const py::tuple& keys, const py::tuple& ways, py::array x,
             py::array hashes) {
  const int64_t rows = py::len(records), width = py::len(keys);
  if (x.size() < width * rows || int64_t(py::len(ways)) != width) throw py::value_error("x");
  T* value = const_cast<T*>(data_of<T>("x", x, x.size()));
  int32_t* hash = const_cast<int32_t*>(data_of<int32_t>("hashes", hashes, hashes.size()));
  for (int64_t r = 0; r < rows; ++r) {
    const py::object record = records[r];
    if (!PyDict_CheckExact(record.ptr())) return false;
    for (int64_t j = 0, at = r; j < width; ++j) {
      PyObject *key = PyTuple_GET_ITEM(keys.ptr(), j), *way = PyTuple_GET_ITEM(ways.ptr(), j);
      PyObject* cell = key == Py_None ? key : PyDict_GetItem(record.ptr(), key);
      double number = NAN;
      if (!cell) return false;
      if (way == Py_True) {
        if (at >= hashes.size() || !hash_of(cell, hash[at])) return false;
        at += rows;
      } else if (way != Py_False) {
        if (!(way == Py_None ? number_of(cell, number) : code_of(cell, way, number))) return false;
      }
      value[j * rows + r] = T(number);
    }
  }
  return true;
}

bool read_records(const py::list& records, const py::tuple& keys, const py::tuple& ways,
                  const py::array& x, const py::array& hashes) {
  return (x.itemsize() == 4 ? read_as<float> : read_as<double>)(records, keys, ways, x, hashes);
}

}  // namespace

void add_records(py::module_& module) { module.def("read_records", read_records); }

}  // namespace deeptlf
