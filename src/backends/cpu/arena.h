#pragma once

#include "backends/cpu/kernels.h"

namespace kvattn::cpu {

// Hands out pieces of a workspace, each on a cache line. Without memory it only counts, so the
// code that lays a workspace out also measures it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory)
      : base_(memory + (0 - reinterpret_cast<uintptr_t>(memory)) % kCacheLine) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* start = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return reinterpret_cast<T*>(start);
  }

  [[nodiscard]] int64_t used() const { return used_; }
  // Enough for what was taken, from memory of any alignment.
  [[nodiscard]] int64_t needed() const { return used_ + kCacheLine; }

  // The arena that follows this one after `bytes` more.
  [[nodiscard]] Arena skip(int64_t bytes) const {
    Arena later = *this;
    later.used_ += bytes;
    return later;
  }

 private:
  std::byte* base_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace kvattn::cpu
