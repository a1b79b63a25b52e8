// Records commands: into an engine's command buffer, or else into ones that it submits itself.
//
// A dispatch's arguments outgrow push constants, so they are written to one uniform buffer by a
// command just ahead of it. A recording therefore holds all that it needs, and can be run again.
#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "backends/vulkan/memory.h"

namespace kvattn::vulkan {

class Stream {
 public:
  explicit Stream(const LogicalDevice& device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { settle(); }

  [[nodiscard]] vk::PipelineLayout layout() const { return *layout_; }
  // Once work has been lost, no later result can be trusted.
  [[nodiscard]] bool is_broken() const { return is_broken_; }

  // `queue` is a VkCommandBuffer, or null. A submission has at most one long dispatch, since
  // watchdogs time submissions.
  void dispatch(vk::Pipeline pipeline, int groups, std::span<const std::byte> arguments,
                bool is_long, void* queue);
  void clear(const kva_buffer& buffer, int64_t bytes, void* queue);

  void flush();
  // These have finished when they return.
  void copy(const kva_buffer& from, const kva_buffer& to, int64_t bytes);
  void finish();
  // Ahead of freeing something. If the device has failed, nothing is in use any more.
  void settle() noexcept;

 private:
  struct Batch {
    vk::CommandBuffer commands;
    vk::UniqueFence fence;
    bool is_pending = false;
  };

  template <class Work>
  void locked(Work work, const void* queue = nullptr);
  vk::CommandBuffer commands_for(void* queue);
  void barrier(vk::CommandBuffer commands) const;
  void transfer(const kva_buffer& from, const kva_buffer& to, int64_t bytes);
  void submit();
  void wait_for(Batch& batch);
  void drain();

  const LogicalDevice& device_;
  Allocation arguments_, staging_;
  vk::UniqueDescriptorSetLayout set_layout_;
  vk::UniquePipelineLayout layout_;
  vk::UniqueDescriptorPool set_pool_;
  vk::DescriptorSet set_;
  vk::UniqueCommandPool command_pool_;

  std::mutex lock_;
  std::array<Batch, 16> batches_;  // taken in turn
  size_t current_ = 0;
  bool is_recording_ = false, has_long_dispatch_ = false;
  std::atomic<bool> is_broken_{false};
};

}  // namespace kvattn::vulkan
