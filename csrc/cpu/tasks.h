// Dividing work among threads, and their scratch memory.
#pragma once

#include <new>

#include "cpu/kernels.h"

namespace deeptlf::cpu::DEEPTLF_ISA {

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : block_(::operator new(size * sizeof(T) + kLine)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(block_); }
  T* data() const { return reinterpret_cast<T*>((uintptr_t(block_) + kLine) & -kLine); }

 private:
  static constexpr uintptr_t kLine = 64;
  void* block_;
};

struct Range {
  int64_t begin, end;
};

// Part `part` of `parts` nearly equal ones of [0, size), cut at multiples of `unit`.
inline Range share(int64_t size, int64_t part, int64_t parts, int64_t unit = 1) {
  const int64_t units = ceil_div(size, unit);
  return {units * part / parts * unit, lesser(units * (part + 1) / parts * unit, size)};
}

// How many threads a job of about this many cycles is worth.
inline int64_t threads_for(const Threads& threads, double cycles) {
  return greater<int64_t>(1, int64_t(lesser(double(threads.count), cycles / threads.least_cycles)));
}

template <class F>
void parallel(const Threads& threads, int64_t n, const F& task) {
  if (n == 1) return task(0);
  threads.run(n, [](int64_t i, const void* f) { (*static_cast<const F*>(f))(i); }, &task);
}

// Calls body(range) on shares of [0, size), each item of which costs about `cycles`.
template <class F>
void parallel_ranges(const Threads& threads, int64_t size, int64_t unit, double cycles,
                     const F& body) {
  const int64_t parts = lesser(threads_for(threads, size * cycles), ceil_div(size, unit));
  parallel(threads, parts, [&](int64_t part) { body(share(size, part, parts, unit)); });
}

}  // namespace deeptlf::cpu::DEEPTLF_ISA
