// Runs a grid on the host: a block at a time, with a fiber for each CUDA thread.
//
// To ThreadSanitizer each fiber is a thread, ordered only as CUDA would order it: by the ends of a
// launch, __syncthreads and __syncwarp, and not by shuffles or ballots. Neighbouring blocks use
// different fibers, so a race between them shows too. This file itself is not instrumented.
#include <cxxabi.h>
#include <dlfcn.h>
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda/runtime.cuh"

#ifdef THREAD_SANITIZER
#define IF_THREAD(...) __VA_ARGS__
#define IF_ADDRESS(...)
#else
#define IF_THREAD(...)
#define IF_ADDRESS(...) __VA_ARGS__
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace deeptlf::cuda {
namespace {

constexpr int kMaxThreads = 256, kStackBytes = 64 * 1024;

struct Barrier {
  int waiting;
  int64_t round;
  char tokens[2];  // a slow thread must not acquire what a fast one released in the next round
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][32];
};

struct Fiber {
  ucontext_t context;
  const void* stack;
  size_t stack_bytes;
  void* identity;
  const Barrier* barrier;  // at which it waits, until `round` ends
  int64_t round;
  bool done;
};

struct Block {
  Fiber fibers[kMaxThreads];
  Warp warps[kMaxThreads / 32];
  Barrier barrier;
};

Block blocks[2], *block;
Fiber scheduler, *current;
int32_t* shared;
void (*body)(void*);
void* body_context;
char launched, finished;

void require(bool ok, const char* fault) {
  if (!ok) fprintf(stderr, "%s\n", fault), abort();
}

void switch_to(Fiber& next) {
  Fiber& self = *current;
  current = &next;
  IF_ADDRESS(void* frames; __sanitizer_start_switch_fiber(&frames, next.stack, next.stack_bytes));
  IF_THREAD(__tsan_switch_to_fiber(next.identity, __tsan_switch_to_fiber_no_sync));
  // Not swapcontext, which AddressSanitizer intercepts to clear the stack's guards.
  volatile bool resumed = false;
  getcontext(&self.context);
  if (!resumed) resumed = true, setcontext(&next.context);
  IF_ADDRESS(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void fiber_main() {
  IF_ADDRESS(__sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes));
  for (;;) {
    IF_THREAD(__tsan_acquire(&launched));
    body(body_context);
    IF_THREAD(__tsan_release(&finished));
    current->done = true;
    switch_to(scheduler);
  }
}

void start(Fiber& fiber) {
  fiber.done = false, fiber.barrier = nullptr;
  if (fiber.stack) return;
  fiber.stack = malloc(fiber.stack_bytes = kStackBytes);
  getcontext(&fiber.context);
  fiber.context.uc_stack = {const_cast<void*>(fiber.stack), 0, kStackBytes};
  makecontext(&fiber.context, fiber_main, 0);
  IF_THREAD(fiber.identity = __tsan_create_fiber(0));
}

void wait_at(Barrier& barrier, int count, bool orders_memory) {
  [[maybe_unused]] char* token = &barrier.tokens[barrier.round % 2];
  IF_THREAD(if (orders_memory) __tsan_release(token));
  current->barrier = &barrier, current->round = barrier.round;
  if (++barrier.waiting == count) barrier.waiting = 0, ++barrier.round;
  switch_to(scheduler);
  IF_THREAD(if (orders_memory) __tsan_acquire(token));
}

const uint64_t* exchange(unsigned mask, uint64_t value) {
  require(mask == ~0u, "only whole warps can exchange values");
  Warp& warp = block->warps[threadIdx.x / 32];
  uint64_t* values = warp.values[warp.barrier.round % 2];
  values[threadIdx.x % 32] = value;
  wait_at(warp.barrier, 32, false);
  return values;
}

void run_block(int threads) {
  for (int t = 0; t < threads; ++t) start(block->fibers[t]);
  for (int running = threads; running;) {
    bool moved = false;
    for (int turn = 0; turn < threads; ++turn) {
      threadIdx.x = host::reversed ? threads - 1 - turn : turn;
      Fiber& fiber = block->fibers[threadIdx.x];
      if (fiber.done || (fiber.barrier && fiber.barrier->round == fiber.round)) continue;
      switch_to(fiber);
      moved = true, running -= fiber.done;
    }
    require(moved, "deadlock: some threads never reach a barrier");
  }
}

}  // namespace

Limits host::limits;
unsigned host::max_blocks;
bool host::reversed;

void host::run_grid(void* kernel, dim3 grid, int threads, int64_t shared_bytes, void (*call)(void*),
                    void* context) {
  require(grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= 65535, "invalid grid");
  require(threads > 0 && threads <= kMaxThreads && threads % 32 == 0, "invalid block");
  require(shared_bytes >= 0 && shared_bytes <= limits.shared_bytes, "too much shared memory");
  Dl_info symbol;
  require(dladdr(kernel, &symbol) && symbol.dli_sname, "the kernel has no name");
  char* name = abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr);
  printf("%s %u\n", name, grid.x * grid.y), free(name);

  grid.x = lesser(grid.x, max_blocks);
  gridDim = grid, blockDim = threads, body = call, body_context = context, current = &scheduler;
  IF_THREAD(scheduler.identity = __tsan_get_current_fiber());
  const int64_t count = int64_t(grid.x) * grid.y;
  // Each block has new shared memory, full of NaN, and no more than it asked for.
  void** memories = new void*[count];
  for (int64_t i = 0; i < count; ++i)
    memories[i] = memset(malloc(shared_bytes), 0xff, shared_bytes);
  IF_THREAD(__tsan_release(&launched));
  for (int64_t turn = 0; turn < count; ++turn) {
    const int64_t i = reversed ? count - 1 - turn : turn;
    blockIdx = dim3(i % grid.x, i / grid.x);
    block = &blocks[(blockIdx.x + blockIdx.y) % 2], shared = static_cast<int32_t*>(memories[i]);
    run_block(threads);
  }
  IF_THREAD(__tsan_acquire(&finished));
  for (int64_t i = 0; i < count; ++i) free(memories[i]);
  delete[] memories;
}

uint64_t host::shuffle(unsigned mask, uint64_t value, int distance) {
  const int lane = threadIdx.x % 32;
  return exchange(mask, value)[lane ^ distance];
}

uint32_t __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = exchange(mask, vote);
  uint32_t word = 0;
  for (int lane = 0; lane < 32; ++lane) word |= votes[lane] << lane;
  return word;
}

int32_t* shared_memory() { return shared; }
void __syncthreads() { wait_at(block->barrier, blockDim.x, true); }
void __syncwarp() { wait_at(block->warps[threadIdx.x / 32].barrier, 32, true); }

}  // namespace deeptlf::cuda
