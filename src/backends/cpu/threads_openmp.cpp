#include <omp.h>
#include <pthread.h>

#include "backends/cpu/threads.h"

namespace kvattn::cpu {
namespace {

// A forked child inherits GNU OpenMP's list of threads but not the threads, and would wait for
// them.
bool can_use_openmp() {
  static bool forked = false;
  [[maybe_unused]] static const int watching =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return !forked;
}

}  // namespace

void run_on_threads(int workers, ThreadTask task, void* argument) {
  if (!can_use_openmp()) return task(argument, 0);
#pragma omp parallel num_threads(workers)
  task(argument, omp_get_thread_num());
}

int default_threads() { return omp_get_max_threads(); }

}  // namespace kvattn::cpu
