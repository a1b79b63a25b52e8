#include "backends/cpu/team.h"

#include "backends/cpu/threads.h"
#include "core/float_mode.h"

namespace kvattn::cpu {

void Team::enter(int worker) {
  const FloatMode mode(Subnormals::flush);
  if (!polls_while_idle_) return call_(work_, worker);
  std::unique_lock guard(lock_);
  ++busy_workers_;
  guard.unlock();
  call_(work_, worker);
  guard.lock();
  --busy_workers_;
  guard.unlock();
  if (worker == 0) return poll_until_all_are_done();
  worker_done_.notify_one();
}

void Team::poll_until_all_are_done() {
  constexpr std::chrono::milliseconds kInterval{10};
  const auto all_are_done = [&] {
    std::unique_lock guard(lock_);
    return worker_done_.wait_for(guard, kInterval, [&] { return busy_workers_ == 0; });
  };
  while (!all_are_done()) {
    if (cancelled(0)) return;
  }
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
