// Before a kernel is used on a device, it answers a small problem in the same formats. That guards
// against a compiler, a driver or a device that is not what the kernel takes it for.
#pragma once

#include "backends/simt/gpu.h"
#include "core/problem.h"

namespace kvattn::simt {

// For one device, and all its contexts.
class KnownAnswers {
 public:
  // Only the first question about a kernel and a format takes time, or allocates.
  bool passes(const Gpu& gpu, int kernel, const Problem& wanted);
  [[nodiscard]] int failures() const { return failures_; }

 private:
  // A bit for each format that has passed as K, and one for each as V.
  using Record = uint32_t;
  static constexpr Record kFailed = 1U << 31;
  static_assert(2 * kFormats.size() < 32);

  std::mutex lock_;
  std::array<std::atomic<Record>, kTilings.size()> records_{};
  std::atomic<int> failures_{0};
};

}  // namespace kvattn::simt
