#include "backends/cpu/lookahead.h"

namespace kvattn::cpu {
namespace {

// Splitting a shorter run would make the loops' lengths follow its address, and mispredicting those
// costs more than an uneven flow.
constexpr int64_t kLongestWholeRun = 640;

// Inlined, since GCC may drop a call that does nothing but prefetch.
[[gnu::always_inline]] inline void prefetch_lines(uintptr_t first, uintptr_t end) {
  Trickle lines{first, kCacheLine};
  while (lines.at + 3 * kCacheLine < end) {
    for (int i = 0; i < 4; ++i) lines.next();
  }
  while (lines.at < end) lines.next();
}

}  // namespace

Lookahead::Lookahead(const Runs& runs) : runs_(runs) {
  enter_run();
  if (runs.start_count == 1 && runs.bytes == runs.stride) run_end_ = UINTPTR_MAX;  // all one run
}

void Lookahead::enter_run() {
  at_ = reinterpret_cast<uintptr_t>(runs_.starts[start_]) + runs_.offset;
  run_end_ = runs_.bytes > kLongestWholeRun ? at_ + runs_.bytes : 0;
}

void Lookahead::next_run() {
  if (++start_ == runs_.start_count) {
    start_ = 0;
    runs_.offset += runs_.stride;
  }
  enter_run();
}

void Lookahead::burst(int64_t bytes) {
  if (run_end_ == 0) {
    for (owed_bytes_ += bytes; owed_bytes_ > 0; owed_bytes_ -= runs_.bytes, next_run()) {
      prefetch_lines(at_, at_ + runs_.bytes);
      Trickle{at_ + runs_.bytes - 1, 0}.next();
    }
    return;
  }
  for (; at_ + bytes >= run_end_; next_run()) {
    bytes -= static_cast<int64_t>(run_end_ - at_);
    prefetch_lines(at_ - at_ % kCacheLine, run_end_);
  }
  prefetch_lines(at_, at_ + bytes);
  at_ += bytes;
}

}  // namespace kvattn::cpu
