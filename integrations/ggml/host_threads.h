// A parallel-for on threads that the host has started. While its first thread makes the call,
// the others wait for a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

namespace kvattn::ggml {

// Each object runs at most one parallel-for, for one node.
class HostThreads {
 public:
  using Task = void (*)(void*, int32_t);

  // On the first thread, with no more tasks than there are threads.
  void run(int32_t count, Task task, void* argument) {
    count_ = count;
    task_ = task;
    argument_ = argument;
    release();
    task(argument, 0);
    wait_until([&] { return finished_.load(std::memory_order_acquire) == count - 1; });
  }

  // On the first thread, whether or not there was anything to run.
  void release() { decided_.store(true, std::memory_order_release); }

  // On each other thread.
  void run_task(int32_t index) {
    wait_until([&] { return decided_.load(std::memory_order_acquire); });
    if (index >= count_) return;
    task_(argument_, index);
    finished_.fetch_add(1, std::memory_order_release);
  }

 private:
  // Spins, as the host's barriers do, but gives way if there are more threads than processors.
  template <class Condition>
  static void wait_until(Condition holds) {
    constexpr int kSpinsBeforeYielding = 20000;
    for (int spins = 0; !holds(); spins = std::min(spins + 1, kSpinsBeforeYielding)) {
      if (spins == kSpinsBeforeYielding) std::this_thread::yield();
    }
  }

  int32_t count_ = 0;
  Task task_ = nullptr;
  void* argument_ = nullptr;
  std::atomic<bool> decided_{false};
  std::atomic<int> finished_{0};
};

}  // namespace kvattn::ggml
