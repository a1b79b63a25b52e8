// The device's pipelines, each built when it is first wanted.
#pragma once

#include <functional>
#include <map>

#include "backends/gpu/checked_kernels.h"
#include "backends/metal/driver.h"
#include "backends/metal/tiling.h"

namespace kvattn::metal {

struct Pipeline {
  Owned state;
  int threads = 0, group_bytes = 0;

  explicit operator bool() const { return state != nullptr; }
};

class Kernels {
 public:
  using Check = std::function<bool(const gpu::AttentionKernel&)>;

  explicit Kernels(Driver& driver) : driver_(driver) {}

  // Null if it cannot be built or failed the check.
  const gpu::AttentionKernel* attention(const Tiling& tiling, const Check& check);
  [[nodiscard]] int failures() const { return attention_.failures(); }

  [[nodiscard]] const Pipeline& pipeline(int kernel) const { return attention_.pipeline(kernel); }
  // Only a conversion has formats.
  const Pipeline& pipeline(gpu::Utility utility, const gpu::ShaderFormat& from = {},
                           const gpu::ShaderFormat& to = {});

 private:
  using Attention = gpu::CheckedKernels<Tiling, Pipeline>;

  Owned build(const char* function, const Constants& constants, int threads, std::string& why);

  Driver& driver_;
  Attention attention_;
  std::mutex utilities_lock_;
  std::map<std::tuple<gpu::Utility, kva_format, kva_format>, Pipeline> utilities_;
};

}  // namespace kvattn::metal
