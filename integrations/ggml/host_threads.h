// A parallel-for on threads that the host has started. While its first thread computes a node, the
// others wait for tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

namespace kvattn::ggml {

// Each object serves one node, once.
class HostThreads {
 public:
  using Task = void (*)(void*, int32_t);

  // On the first thread. `work` may call run() and split() any number of times.
  template <class Work>
  void lead(int32_t threads, Work work) {
    threads_ = threads;
    work();
    start_round(0, nullptr, nullptr);
  }

  // On each other thread.
  void follow(int32_t index) {
    for (int64_t round = 1;; ++round) {
      wait_until([&] { return round_.load(std::memory_order_acquire) == round; });
      if (task_ == nullptr) return;
      if (index < count_) task_(argument_, index);
      busy_.fetch_sub(1, std::memory_order_release);
    }
  }

  // With no more tasks than there are threads.
  void run(int32_t count, Task task, void* argument) {
    if (count > 1) start_round(count, task, argument);
    finish_side_work();
    task(argument, 0);
    wait_until([&] { return busy_.load(std::memory_order_acquire) == 0; });
  }

  // Calls work(begin, end), which must not throw, for pieces of [0, count). A piece has at least
  // `least` items, unless it is the only one.
  template <class Work>
  void split(int64_t count, int64_t least, Work work) {
    const int64_t pieces = std::clamp<int64_t>(count / std::max<int64_t>(least, 1), 1, threads_);
    auto piece = [&](int64_t i) { work(count * i / pieces, count * (i + 1) / pieces); };
    run(
        static_cast<int32_t>(pieces),
        [](void* erased, int32_t i) { (*static_cast<decltype(piece)*>(erased))(i); }, &piece);
  }

  // This thread does `side`, which may not use the others, while they start on the first tasks of
  // `work`. Those should share out their items as they go. Neither may throw.
  template <class Side, class Work>
  void overlap(Side side, Work work) {
    side_work_ = std::ref(side);
    work();
    finish_side_work();
  }

  [[nodiscard]] int32_t count() const { return threads_; }

 private:
  void finish_side_work() {
    if (side_work_) std::exchange(side_work_, nullptr)();
  }

  void start_round(int32_t count, Task task, void* argument) {
    count_ = count;
    task_ = task;
    argument_ = argument;
    busy_.store(threads_ - 1, std::memory_order_relaxed);
    round_.fetch_add(1, std::memory_order_release);
  }

  // Spins, as the host's barriers do, but gives way if there are more threads than processors.
  template <class Condition>
  static void wait_until(Condition holds) {
    constexpr int kSpinsBeforeYielding = 20000;
    for (int spins = 0; !holds(); spins = std::min(spins + 1, kSpinsBeforeYielding)) {
      if (spins == kSpinsBeforeYielding) std::this_thread::yield();
    }
  }

  int32_t threads_ = 1, count_ = 0;
  Task task_ = nullptr;  // null in the last round
  void* argument_ = nullptr;
  std::function<void()> side_work_;
  std::atomic<int64_t> round_{0};
  std::atomic<int32_t> busy_{0};
};

}  // namespace kvattn::ggml
