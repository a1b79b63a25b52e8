// Prefetches the next tile's cache lines while kernels work on the current one. Memory is kept busy
// only by an even flow: a burst stalls the processor, and a pause is lost. So kernels report their
// work as they go, and the lines are spread over as much work as the previous tile took.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvattn::cpu {

inline constexpr int kCacheLine = 64;

inline void prefetch_row(const std::byte* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at);
  __builtin_prefetch(row + bytes - 1);
}

class Prefetcher {
 public:
  // `bytes` bytes from `offset` past each of `count` starts.
  struct Runs {
    const std::byte* const* starts = nullptr;
    int count = 0;
    int64_t offset = 0, bytes = 0;
  };

  // Drops what is left of the previous runs. The starts must last until the next call.
  void start(const Runs& keys, const Runs& values);

  // `work` is roughly a number of vector instructions. Equal work gets an equal number of lines,
  // rounded up, since a mispredicted branch costs more than a line that is early.
  [[gnu::always_inline]] void advance(uint64_t work) {
    work_ += work;
    const uint64_t lines = (work * rate_ + kWholeLine - 1) / kWholeLine;
    if (lines == 0) return;
    uintptr_t at = at_;
    const uintptr_t end = at + lines * kCacheLine;
    if (end > end_) [[unlikely]] {
      owed_ += static_cast<int64_t>(lines);
      return owed_ >= burst_ ? cross_runs() : void();
    }
    at_ = end;
    for (; at != end; at += kCacheLine) prefetch(at);
  }

 private:
  static constexpr uint64_t kWholeLine = 1 << 16;
  // Short runs go several at a time, so that the waits for their pages' addresses overlap.
  static constexpr int64_t kBurstLines = 16;

  // Into L2, which can have more lines on their way than L1: on Zen 4 this reads 40% faster.
  [[gnu::always_inline]] static void prefetch(uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
  void cross_runs();

  uint64_t work_ = 0, rate_ = 0;  // the second in lines for each unit of the first
  uintptr_t at_ = 0, end_ = 0;    // of the current run
  int64_t owed_ = 0;              // lines that are due beyond it
  int64_t burst_ = 1;
  Runs runs_, later_runs_;
};

}  // namespace kvattn::cpu
