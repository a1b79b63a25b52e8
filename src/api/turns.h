// A lock that refuses a thread which already holds it: a callback would wait for itself for ever.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "core/error.h"

namespace kvattn {

class Turns {
 public:
  explicit Turns(const char* advice) : advice_(advice) {}

  [[nodiscard]] bool is_held_by_this_thread() const {
    return holder_ == std::this_thread::get_id();
  }

  void lock() {
    require(!is_held_by_this_thread(), "this thread is already within a call on this ", advice_);
    mutex_.lock();
    holder_ = std::this_thread::get_id();
  }
  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  const char* advice_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

}  // namespace kvattn
