#include "backends/cpu/prefetcher.h"

#include <algorithm>
#include <utility>

namespace kvattn::cpu {

void Prefetcher::start(const Runs& keys, const Runs& values) {
  constexpr uint64_t kLeastWork = 4;  // that any kernel spends on a line
  const auto lines_of = [](const Runs& runs) { return runs.count * (runs.bytes / kCacheLine + 1); };
  const uint64_t lines = lines_of(keys) + lines_of(values);
  rate_ = lines * kWholeLine / (std::max(work_, lines * kLeastWork) + 1) + 1;
  work_ = at_ = end_ = 0;
  owed_ = 0;
  burst_ = keys.bytes < kBurstLines * kCacheLine ? kBurstLines : 1;
  runs_ = keys;
  later_runs_ = values;
}

void Prefetcher::cross_runs() {
  const auto ends_soon = [&] {
    return at_ < end_ && static_cast<int64_t>(end_ - at_) < burst_ * kCacheLine;
  };
  for (; owed_ > 0 || ends_soon(); --owed_, at_ += kCacheLine) {
    if (at_ >= end_) {
      if (runs_.count == 0) runs_ = std::exchange(later_runs_, {});
      if (runs_.count == 0) {
        rate_ = 0;
        return;
      }
      --runs_.count;
      const uintptr_t first = reinterpret_cast<uintptr_t>(*runs_.starts++) + runs_.offset;
      at_ = first - first % kCacheLine;
      end_ = first + runs_.bytes;
    }
    prefetch(at_);
  }
}

}  // namespace kvattn::cpu
