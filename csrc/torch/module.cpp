// deeptlf_kernels._C. Loading it registers the operators of this folder.
#include "python/instruction_sets.h"

namespace deeptlf {
void add_program(py::module_& module);
}

PYBIND11_MODULE(_C, module) {
  deeptlf::add_instruction_sets(module);
  deeptlf::add_program(module);
  module.attr("has_cuda") = bool(DEEPTLF_CUDA);
}
