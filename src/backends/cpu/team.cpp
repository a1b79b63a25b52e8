#include "backends/cpu/team.h"

#include "backends/cpu/threads.h"
#include "core/float_mode.h"

namespace kvattn::cpu {

void Team::enter(int worker) {
  const FloatMode mode(Subnormals::flush);
  call_(work_, worker);
}

void Team::start() {
  if (workers_ == 1) {
    enter(0);
  } else if (parallel_for_.function != nullptr) {
    // Numbered by arrival, so that worker 0 is at work even if the tasks run one after another.
    const auto task = [](void* erased, int32_t /*index*/) {
      Team& team = *static_cast<Team*>(erased);
      team.enter(team.arrivals_++);
    };
    parallel_for_.function(parallel_for_.user, workers_, task, this);
  } else {
    const auto task = [](void* erased, int worker) { static_cast<Team*>(erased)->enter(worker); };
    run_on_threads(workers_, task, this);
  }
}

}  // namespace kvattn::cpu
