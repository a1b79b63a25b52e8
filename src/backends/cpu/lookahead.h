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

// Equal runs of bytes. The first ones begin `offset` past each of `starts`, and later ones repeat
// that pattern every `stride` bytes. So evenly spaced runs need only one start.
struct Runs {
  const std::byte* const* starts = nullptr;
  int start_count = 0;
  int64_t offset = 0, stride = 0, bytes = 0;
};

// For decode, a run at a time. A tile has one run per token, one per head, or just one.
class Lookahead {
 public:
  Lookahead() = default;
  explicit Lookahead(const Runs& runs);

  void burst(int64_t bytes);

  // For `count` prefetches that are at most a line apart.
  [[gnu::always_inline]] Trickle trickle(int64_t step, int64_t count) {
    const Trickle lines{at_, step};
    if (at_ + step * count < run_end_) {
      at_ += step * count;
      return lines;
    }
    burst(step * count);
    return {lines.at, 0};
  }

 private:
  void enter_run();
  void next_run();

  uintptr_t at_ = 0, run_end_ = 0;  // the second is 0 for runs that are prefetched only whole
  Runs runs_;
  int start_ = 0;
  int64_t owed_bytes_ = 0;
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
