#include "backends/cpu/team.h"

#include <omp.h>
#include <pthread.h>

#include "core/float_mode.h"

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

void Team::enter(int worker) {
  const FloatMode mode(Subnormals::flush);
  call_(work_, worker);
}

void Team::start() {
  if (workers_ == 1 || (parallel_for_.function == nullptr && !can_use_openmp())) {
    enter(0);
  } else if (parallel_for_.function != nullptr) {
    // Numbered by arrival, so that worker 0 is at work even if the tasks run one after another.
    const auto task = [](void* erased, int32_t /*index*/) {
      Team& team = *static_cast<Team*>(erased);
      team.enter(team.arrivals_++);
    };
    parallel_for_.function(parallel_for_.user, workers_, task, this);
  } else {
#pragma omp parallel num_threads(workers_)
    enter(omp_get_thread_num());
  }
}

int default_threads() { return omp_get_max_threads(); }

}  // namespace kvattn::cpu
