// Each of the two extension modules has its own copy of the kernels, and chooses among them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"

namespace deeptlf {

namespace py = pybind11;

inline void add_instruction_sets(py::module_& module) {
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", [] { return cpu::active().name; });
  module.def("use_instruction_set", cpu::use_instruction_set);
}

}  // namespace deeptlf
