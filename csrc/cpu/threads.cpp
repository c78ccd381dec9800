#include "cpu/threads.h"

#include <dlfcn.h>

namespace convtune {
namespace {

// Borrows the runtime that is already loaded: a second pool would fight its spinning workers.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
  int (*max_threads)() = nullptr;

  OpenMp() {
    // A lookup in torch's library finds its runtime, whatever a wheel has renamed that to.
    for (const char* name : {"libtorch_cpu.so", "libgomp.so.1"}) {
      void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
      if (!library) continue;
      parallel = reinterpret_cast<decltype(parallel)>(dlsym(library, "GOMP_parallel"));
      max_threads = reinterpret_cast<decltype(max_threads)>(dlsym(library, "omp_get_max_threads"));
      if (parallel && max_threads) return;
    }
    parallel = nullptr;
  }
};

const OpenMp& open_mp() {
  static const OpenMp runtime;
  return runtime;
}

}  // namespace

Index thread_count() { return open_mp().parallel ? open_mp().max_threads() : 1; }

void run_team(void (*task)(void*), void* argument) {
  open_mp().parallel ? open_mp().parallel(task, argument, 0, 0) : task(argument);
}

}  // namespace convtune
