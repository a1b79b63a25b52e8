// Prefetching of the next tile while the current one is worked on. Memory is kept busy only by an
// even flow: a burst stalls the processor, and a pause is lost.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvattn::cpu {

inline constexpr int kCacheLine = 64;

// Prefetches that an inner loop issues one by one.
struct Trickle {
  uintptr_t at;
  int64_t step;

  [[gnu::always_inline]] void next() {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object
    __builtin_prefetch(reinterpret_cast<const void*>(at));
    at += step;
  }
};

inline void prefetch_row(const std::byte* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at);
  __builtin_prefetch(row + bytes - 1);
}

// For decode, in address order. A tile is a set of equal runs of bytes: one per token, one per
// head, or just one.
struct Lookahead {
  uintptr_t at = 0, run_end = 0;
  int64_t run_bytes = 0, run_stride = 0;

  [[gnu::always_inline]] void burst(int64_t bytes) {
    while (at + bytes >= run_end) [[unlikely]] {
        bytes -= static_cast<int64_t>(run_end - at);
        for (Trickle lines{at - at % kCacheLine, kCacheLine}; lines.at < run_end;) lines.next();
        run_end += run_stride;
        at = run_end - run_bytes;
      }
    Trickle lines{at, kCacheLine};
    at += bytes;
    for (; lines.at + 3 * kCacheLine < at;) {
      for (int i = 0; i < 4; ++i) lines.next();
    }
    while (lines.at < at) lines.next();
  }

  // For `count` prefetches that are at most a line apart.
  [[gnu::always_inline]] Trickle trickle(int64_t step, int64_t count) {
    const Trickle lines{at, step};
    if (at + step * count < run_end) {
      at += step * count;
      return lines;
    }
    burst(step * count);
    return {lines.at, 0};
  }
};

// For prefill: scattered lines, a few of which are prefetched between products.
class Errands {
 public:
  void clear() { done_ = count_ = 0; }

  // What does not fit is left out.
  void add(const std::byte* first, int64_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(first);
    int count = count_;
    for (uintptr_t line = start - start % kCacheLine; line < start + bytes && count < kMost;
         line += kCacheLine)
      lines_[count++] = line;
    count_ = count;
  }

  // How many to run at a time, to be done after `times`.
  [[nodiscard, gnu::always_inline]] int share(int times) const {
    return (count_ - done_ + times - 1) / times;
  }

  [[gnu::always_inline]] void run(int lines) {
    const int end = done_ + lines < count_ ? done_ + lines : count_;
    for (int i = done_; i < end; ++i) Trickle{lines_[i], 0}.next();
    done_ = end;
  }

 private:
  static constexpr int kMost = 1024;

  int done_ = 0, count_ = 0;
  std::array<uintptr_t, kMost> lines_;
};

}  // namespace kvattn::cpu
