// Threads without OpenMP. A call borrows a whole pool, so concurrent and nested calls never wait
// for one another. Pools last as long as the process: a host may still compute while it exits.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "backends/cpu/quota.h"
#include "backends/cpu/threads.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sched.h>
#endif

namespace kvattn::cpu {
namespace {

class Pool {
 public:
  static void run(int workers, ThreadTask task, void* argument) {
    Pool& pool = borrow();
    pool.share(workers - 1, task, argument);
    pool.borrowed_ = false;
  }

 private:
  static Pool& borrow() {
    static std::atomic<Pool*> pools{nullptr};
    // A forked child has none of their threads, so it starts afresh.
    [[maybe_unused]] static const int watching =
        pthread_atfork(nullptr, nullptr, [] { pools = nullptr; });

    // New ones go last, so that a lone caller always gets the pool that it warmed.
    std::atomic<Pool*>* link = &pools;
    for (;;) {
      Pool* pool = *link;
      if (pool == nullptr) {
        auto* fresh = new Pool;
        if (link->compare_exchange_strong(pool, fresh)) return *fresh;
        delete fresh;
      }
      if (!pool->borrowed_.exchange(true)) return *pool;
      link = &pool->next_;
    }
  }

  void share(int helpers, ThreadTask task, void* argument) noexcept {
    grow(helpers);
    task_ = task;
    argument_ = argument;
    unfinished_ = helpers;
    seats_ = helpers;
    wake(offered_, helpers);
    task(argument, 0);
    unfinished_ -= seats_.exchange(0);  // no work is left for those still waking
    wait(finished_, [&] { return unfinished_ == 0; });
  }

  void grow(int helpers) {
    try {
      for (; threads_ < helpers; ++threads_) std::thread(&Pool::help, this).detach();
    } catch (const std::exception&) {
      return;  // fewer threads give the same answer
    }
  }

  [[noreturn]] void help() {
    for (;;) {
      wait(offered_, [&] { return seats_ > 0; });
      int seat = seats_;
      if (seat == 0 || !seats_.compare_exchange_strong(seat, seat - 1)) continue;
      task_(argument_, seat);
      if (--unfinished_ == 0) wake(finished_, 1);
    }
  }

  // Spins first, since waking a thread can take as long as a short call.
  template <class Condition>
  void wait(std::condition_variable& change, Condition holds) {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::microseconds(100);
    while (Clock::now() < deadline) {
      if (holds()) return;
    }
    std::unique_lock guard(lock_);
    change.wait(guard, holds);
  }

  void wake(std::condition_variable& change, int sleepers) {
    // Whoever saw the old state under the lock is asleep once we have had it.
    lock_.lock();
    lock_.unlock();
    for (int i = 0; i < sleepers; ++i) change.notify_one();
  }

  std::atomic<Pool*> next_{nullptr};
  std::atomic<bool> borrowed_{true};
  int threads_ = 0;
  ThreadTask task_ = nullptr;
  void* argument_ = nullptr;
  std::atomic<int> seats_{0};  // the worker numbers from 1 to this are untaken
  std::atomic<int> unfinished_{0};
  std::mutex lock_;
  std::condition_variable offered_, finished_;
};

}  // namespace

void run_on_threads(int workers, ThreadTask task, void* argument) {
  Pool::run(workers, task, argument);
}

int default_threads() {
#ifdef __APPLE__
  // The performance cores. An efficiency core with the last item would hold up all the others.
  int cores = 0;
  size_t bytes = sizeof cores;
  if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &bytes, nullptr, 0) == 0 && cores > 0)
    return cores;
#elif defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0)
    return std::min(CPU_COUNT(&allowed), own_processor_quota());
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace kvattn::cpu
