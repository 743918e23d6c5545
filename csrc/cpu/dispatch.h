#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace deeptlf::cpu {

// Those that this machine can run, best first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is among them.
void use_instruction_set(const std::string& name);

const Kernels& active();

}  // namespace deeptlf::cpu
