// The threads of one call. Each has its own range of neighbouring items, so that a thread meets the
// same part of a cache from call to call. When that is used up it takes from the others' ranges, so
// any number of threads that turn up finish the work.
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
  static constexpr int64_t kNoItem = -1;

  class Member {
   public:
    Member(Team& team, int number, int thread)
        : team_(team), number_(number), range_(thread % team.range_count_) {}

    // Below the plan's thread count, and no other member's.
    [[nodiscard]] int number() const { return number_; }
    // The next item of the range that this member is working on, or of any; or kNoItem.
    int64_t claim_own();
    int64_t claim();
    bool cancelled() { return team_.cancelled(number_); }

   private:
    Team& team_;
    int number_, range_;
    int spent_ranges_ = 0;
  };

  // With long items, worker 0 goes on polling after its last one, until the others are done too.
  Team(const ParallelFor& parallel_for, const Plan& plan, const Cancellation& cancellation,
       bool has_long_items = false);

  // Calls work(Member) on each thread.
  template <class Work>
  Outcome run(Work work) {
    work_ = &work;
    call_ = [](void* erased, Member member) { (*static_cast<Work*>(erased))(member); };
    if (!cancelled(0)) start();
    work_ = nullptr;
    return cancelled_ ? Outcome::cancelled : Outcome::finished;
  }

 private:
  static constexpr int kMaxRanges = 128;  // more threads share them

  struct alignas(64) ItemRange {
    int64_t next, end;
  };

  // Only worker 0 asks the caller; without a parallel-for, that is the caller's own thread.
  bool cancelled(int worker) {
    if (worker == 0 && !cancelled_ && cancellation_.requested()) cancelled_ = true;
    return cancelled_.load(std::memory_order_relaxed);
  }

  void start();
  void enter(int worker, int thread);
  void poll_until_all_are_done();

  std::array<ItemRange, kMaxRanges> ranges_;
  ParallelFor parallel_for_;
  int workers_, range_count_;
  Cancellation cancellation_;
  bool polls_while_idle_;
  void* work_ = nullptr;
  void (*call_)(void*, Member) = nullptr;
  std::atomic<bool> cancelled_{false};
  std::atomic<int> arrivals_{0};
  // Only with polls_while_idle_.
  std::mutex lock_;
  std::condition_variable worker_done_;
  int busy_workers_ = 0;
};

}  // namespace kvattn::cpu
