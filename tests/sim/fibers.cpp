// setcontext makes a system call, so it only starts a fiber. Later switches use _longjmp.
#include "sim/fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <vector>

namespace sim {
namespace {

// Not a multiple of the page size, or all the stacks' tops would compete for the same cache sets.
constexpr size_t kStackBytes = (64 << 10) + 320;

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf paused;
  bool ended = true;
};

auto& fibers = *new std::vector<std::unique_ptr<Fiber>>;
jmp_buf scheduler;
Fiber* running = nullptr;
const std::function<void()>* job = nullptr;

[[gnu::noinline]] void switch_stacks(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void fiber_main() {
  for (;;) {
    barrier();
    (*job)();
    running->ended = true;
  }
}

[[gnu::noinline]] void add_fiber() {
  running = fibers.emplace_back(std::make_unique<Fiber>()).get();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = running->stack.get(), .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

}  // namespace

void barrier() { switch_stacks(running->paused, scheduler); }

void run_block(unsigned threads, unsigned* thread, const std::function<void()>& body) {
  while (fibers.size() < threads) add_fiber();
  job = &body;
  for (unsigned i = 0; i < threads; ++i) fibers[i]->ended = false;
  for (unsigned left = threads; left > 0;) {
    for (unsigned i = 0; i < threads; ++i) {
      running = fibers[i].get();
      if (running->ended) continue;
      *thread = i;
      switch_stacks(scheduler, running->paused);
      left -= running->ended;
    }
  }
}

}  // namespace sim
