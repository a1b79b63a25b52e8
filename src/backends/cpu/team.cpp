#include "backends/cpu/team.h"

#include "backends/cpu/threads.h"
#include "core/float_mode.h"

namespace kvattn::cpu {

int64_t Team::Member::claim_own() {
  ItemRange& range = team_.ranges_[range_];
  // Looking first leaves the line of a spent range shared among the threads that pass it.
  if (__atomic_load_n(&range.next, __ATOMIC_RELAXED) >= range.end) return kNoItem;
  const int64_t item = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
  return item < range.end ? item : kNoItem;
}

int64_t Team::Member::claim() {
  for (; spent_ranges_ < team_.range_count_; ++spent_ranges_) {
    if (const int64_t item = claim_own(); item != kNoItem) return item;
    range_ = (range_ + 1) % team_.range_count_;
  }
  return kNoItem;
}

Team::Team(const ParallelFor& parallel_for, const Plan& plan, const Cancellation& cancellation,
           bool has_long_items)
    : parallel_for_(parallel_for),
      // Asked for fewer threads than last time, OpenMP would end the others: all or one.
      workers_(plan.items > 1 ? plan.threads : 1),
      range_count_(std::min(workers_, kMaxRanges)),
      cancellation_(cancellation),
      polls_while_idle_(has_long_items && cancellation.poll != nullptr) {
  const auto start_of = [&](int64_t range) {
    return range * (plan.items / range_count_) + std::min(range, plan.items % range_count_);
  };
  for (int range = 0; range < range_count_; ++range)
    ranges_[range] = {start_of(range), start_of(range + 1)};
}

void Team::enter(int worker, int thread) {
  const FloatMode mode(Subnormals::flush);
  if (!polls_while_idle_) return call_(work_, {*this, worker, thread});
  std::unique_lock guard(lock_);
  ++busy_workers_;
  guard.unlock();
  call_(work_, {*this, worker, thread});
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
    enter(0, 0);
  } else if (parallel_for_.function != nullptr) {
    // Numbered by arrival, so that worker 0 is at work even if the tasks run one after another.
    const auto task = [](void* erased, int32_t index) {
      Team& team = *static_cast<Team*>(erased);
      team.enter(team.arrivals_++, index);
    };
    parallel_for_.function(parallel_for_.user, workers_, task, this);
  } else {
    const auto task = [](void* erased, int worker) {
      static_cast<Team*>(erased)->enter(worker, worker);
    };
    run_on_threads(workers_, task, this);
  }
}

}  // namespace kvattn::cpu
