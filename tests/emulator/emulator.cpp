// The scheduler. Each warp runs as far ahead as the barriers allow before the next one starts, and
// QNORM_EMULATOR_ORDER=reverse runs lanes, warps and blocks from the last. A missing barrier then
// gives a wrong answer in at least one of the two orders.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace {

constexpr unsigned kWarp = 32;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

using Place = void* [5];  // where __builtin_setjmp left off

struct Fiber {
  Place place;
  State state;
  uint64_t offered, received;
  int lane_mask;
  std::vector<char> stack = std::vector<char>(1 << 15);
};

std::vector<Fiber> fibers;
Place scheduler;
const std::function<void()>* body;
bool reversed;

unsigned in_order(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

[[gnu::noinline]] void jump_to(Place place) { __builtin_longjmp(place, 1); }

// Not swapcontext, which makes a system call each time.
[[gnu::noinline]] void switch_to(Place next, Place own) {
  if (!__builtin_setjmp(own)) jump_to(next);
}

void wait_at(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  switch_to(scheduler, self.place);
}

// A fiber serves one block after another.
void thread_main() {
  while (true) {
    wait_at(State::kDone);
    (*body)();
  }
}

void add_fiber() {
  threadIdx.x = fibers.size();
  Fiber& fiber = fibers.emplace_back();
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack.data();
  start.uc_stack.ss_size = fiber.stack.size();
  start.uc_link = nullptr;
  makecontext(&start, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

unsigned count_in(State state, unsigned first, unsigned count) {
  return std::count_if(&fibers[first], &fibers[first] + count,
                       [state](const Fiber& fiber) { return fiber.state == state; });
}

cudaError_t run_warp(unsigned first) {
  while (true) {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + in_order(lane, kWarp);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state == State::kReady) switch_to(fiber.place, scheduler);
    }
    const unsigned shuffling = count_in(State::kAtShuffle, first, kWarp);
    if (shuffling == 0) return cudaSuccess;
    if (shuffling < kWarp) return "only some lanes of a warp reached a shuffle";
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.received = fibers[first + (lane ^ fiber.lane_mask)].offered;
      fiber.state = State::kReady;
    }
  }
}

cudaError_t run_block(unsigned threads) {
  do {
    for (Fiber& fiber : fibers) fiber.state = State::kReady;
    for (unsigned warp = 0; warp < threads / kWarp; ++warp) {
      if (cudaError_t error = run_warp(kWarp * in_order(warp, threads / kWarp))) return error;
    }
  } while (count_in(State::kAtBarrier, 0, threads) == threads);
  const bool finished = count_in(State::kDone, 0, threads) == threads;
  return finished ? cudaSuccess : "only some threads of a block reached a barrier";
}

}  // namespace

void __syncthreads() { wait_at(State::kAtBarrier); }

uint64_t emulator::exchange_in_warp(uint64_t bits, int lane_mask) {
  Fiber& self = fibers[threadIdx.x];
  self.offered = bits;
  self.lane_mask = lane_mask;
  wait_at(State::kAtShuffle);
  return self.received;
}

cudaError_t emulator::run_grid(unsigned blocks, unsigned threads,
                               const std::function<void()>& kernel) {
  if (blocks == 0 || threads % kWarp || threads > 1024) return "invalid configuration argument";
  const char* order = std::getenv("QNORM_EMULATOR_ORDER");
  reversed = order && std::string(order) == "reverse";
  body = &kernel;
  if (fibers.size() != threads) fibers.clear();
  while (fibers.size() < threads) add_fiber();
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = in_order(block, blocks);
    if (cudaError_t error = run_block(threads)) {
      fibers.clear();  // some are stuck inside the kernel
      return error;
    }
  }
  return cudaSuccess;
}
