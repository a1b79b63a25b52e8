// The threads of one call. Workers draw item numbers from a shared counter, so any number of
// them that turn up finish the work.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "core/backend.h"

namespace kvattn::cpu {

// The library's own threads, unless the caller gave a function.
struct ParallelFor {
  kva_parallel_for function = nullptr;
  void* user = nullptr;
};

class Team {
 public:
  // With long items, worker 0 goes on polling after its last one, until the others are done too.
  Team(const ParallelFor& parallel_for, const Plan& plan, const Cancellation& cancellation,
       bool has_long_items = false)
      : parallel_for_(parallel_for),
        // Asked for fewer threads than last time, OpenMP would end the others: all or one.
        workers_(plan.items > 1 ? plan.threads : 1),
        cancellation_(cancellation),
        polls_while_idle_(has_long_items && cancellation.poll != nullptr) {}

  // Calls work(worker), each with its own number below the plan's thread count.
  template <class Work>
  Outcome run(Work work) {
    work_ = &work;
    call_ = [](void* erased, int worker) { (*static_cast<Work*>(erased))(worker); };
    if (!cancelled(0)) start();
    work_ = nullptr;
    return cancelled_ ? Outcome::cancelled : Outcome::finished;
  }

  int64_t claim() { return next_item_.fetch_add(1, std::memory_order_relaxed); }

  // Only worker 0 asks the caller; without a parallel-for, that is the caller's own thread.
  bool cancelled(int worker) {
    if (worker == 0 && !cancelled_ && cancellation_.requested()) cancelled_ = true;
    return cancelled_.load(std::memory_order_relaxed);
  }

 private:
  void start();
  void enter(int worker);
  void poll_until_all_are_done();

  ParallelFor parallel_for_;
  int workers_;
  Cancellation cancellation_;
  bool polls_while_idle_;
  void* work_ = nullptr;
  void (*call_)(void*, int) = nullptr;
  std::atomic<bool> cancelled_{false};
  std::atomic<int> arrivals_{0};
  std::atomic<int64_t> next_item_{0};
  // Only with polls_while_idle_.
  std::mutex lock_;
  std::condition_variable worker_done_;
  int busy_workers_ = 0;
};

}  // namespace kvattn::cpu
