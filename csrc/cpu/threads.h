// Threads that last one call. A pool's threads do not survive a fork, and servers fork.
#pragma once

#include <future>
#include <vector>

#include "cpu/kernels.h"

namespace deeptlf::cpu {

inline Threads own_threads(int64_t count) {
  auto run = [](int64_t n, void (*task)(int64_t, const void*), const void* context) {
    // With both policies, a task for which no thread can be started runs in `get`.
    constexpr auto policy = std::launch::async | std::launch::deferred;
    std::vector<std::future<void>> others;
    for (int64_t i = 1; i < n; ++i) others.push_back(std::async(policy, task, i, context));
    if (n) task(0, context);
    for (std::future<void>& other : others) other.get();
  };
  return {count, run, 300'000};
}

}  // namespace deeptlf::cpu
