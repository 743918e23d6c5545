#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace deeptlf::cpu {

namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace baseline {
extern const Kernels kernels;
}

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512::kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2::kernels);
  }
#endif
  sets.push_back(&baseline::kernels);
  return sets;
}

std::atomic<const Kernels*> current{supported().front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : supported()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* set : supported()) {
    if (name == set->name) return current.store(set);
  }
  throw std::invalid_argument("this machine has no instruction set " + name);
}

const Kernels& active() { return *current; }

}  // namespace deeptlf::cpu
