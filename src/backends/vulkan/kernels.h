// A device's pipelines, each built when it is first wanted.
#pragma once

#include <deque>
#include <functional>
#include <shared_mutex>

#include "backends/gpu/attention.h"
#include "backends/vulkan/stream.h"
#include "backends/vulkan/tiling.h"

namespace kvattn::vulkan {

class Kernels {
 public:
  using Check = std::function<bool(const gpu::AttentionKernel&)>;

  Kernels(const LogicalDevice& device, vk::PipelineLayout layout)
      : device_(device), layout_(layout) {}

  // Null if it cannot be built or failed the check, which runs once. Only that first call takes
  // time, or allocates.
  const gpu::AttentionKernel* attention(const Tiling& tiling, const Check& check);
  [[nodiscard]] int failures() const { return failures_; }

  [[nodiscard]] vk::Pipeline pipeline(int kernel) const;
  vk::Pipeline pipeline(gpu::Utility utility);

 private:
  enum class State { unchecked, sound, disabled };
  struct Entry {
    Tiling tiling;
    vk::UniquePipeline pipeline;
    std::string name;
    gpu::AttentionKernel kernel;
    std::atomic<State> state = State::unchecked;
  };

  [[nodiscard]] Entry* find(const Tiling& tiling);
  Entry& add(const Tiling& tiling);
  [[nodiscard]] vk::UniquePipeline build(Shader shader, const Constants* constants) const;
  // Null, after saying why, if the driver's compiler gives up.
  [[nodiscard]] vk::UniquePipeline try_build(const Tiling& tiling) const;

  const LogicalDevice& device_;
  vk::PipelineLayout layout_;
  std::mutex first_use_lock_;
  mutable std::shared_mutex entries_lock_;
  std::deque<Entry> entries_;
  std::atomic<int> failures_{0};
  std::array<std::pair<std::mutex, vk::UniquePipeline>, 4> utilities_;
};

}  // namespace kvattn::vulkan
