#include <omp.h>
#include <pthread.h>

#include <algorithm>

#include "backends/cpu/quota.h"
#include "backends/cpu/threads.h"
#include "common/choice.h"

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#define KVATTN_HAS_HAD_THREADS (__libc_single_threaded == 0)
#else
#define KVATTN_HAS_HAD_THREADS true
#endif

namespace kvattn::cpu {
namespace {

// A forked child inherits GNU OpenMP's list of threads but not the threads, and would wait for
// them. They may be the program's own, so the watch begins as the library is loaded.
thread_local bool parent_had_threads = false;
bool has_lost_threads = false;
[[maybe_unused]] const int kWatching =
    pthread_atfork([] { parent_had_threads = KVATTN_HAS_HAD_THREADS; }, nullptr,
                   [] { has_lost_threads = has_lost_threads || parent_had_threads; });

}  // namespace

void run_on_threads(int workers, ThreadTask task, void* argument) {
  if (has_lost_threads) return task(argument, 0);
#pragma omp parallel num_threads(workers)
  task(argument, omp_get_thread_num());
}

// OpenMP's own default counts processors, whatever time a container may take on them.
int default_threads() {
  static const bool is_set_by_variable = !variable("OMP_NUM_THREADS").empty();
  static const int processors = omp_get_num_procs();
  const int threads = omp_get_max_threads();
  const bool is_chosen = is_set_by_variable || threads != processors;
  return is_chosen ? threads : std::min(threads, own_processor_quota());
}

}  // namespace kvattn::cpu
