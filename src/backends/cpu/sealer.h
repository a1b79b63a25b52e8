// Seals pages on the CPU's kernels and threads, for a cache on any backend.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/team.h"
#include "core/sealing.h"

namespace kvattn::cpu {

class PageSealer final : public Sealer {
 public:
  PageSealer(const Kernels& kernels, const ParallelFor& parallel_for)
      : kernels_(kernels), parallel_for_(parallel_for) {}

  void seal(const Sealing& page, int threads, std::vector<std::byte>& scratch,
            const Cancellation& cancellation) const override;

 private:
  const Kernels& kernels_;
  ParallelFor parallel_for_;
};

}  // namespace kvattn::cpu
