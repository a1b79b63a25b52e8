// A Vulkan device, for one context.
#pragma once

#include <map>

#include "backends/vulkan/kernels.h"

namespace kvattn::vulkan {

// What the contexts on one device share.
struct Connection {
  template <class... Source>
  explicit Connection(const Source&... source) : device(source...) {}

  LogicalDevice device;
  Stream stream{device};
  Kernels kernels{device, stream.layout()};
};

class Gpu final : public gpu::Gpu {
 public:
  explicit Gpu(std::shared_ptr<Connection> connection);
  ~Gpu() override;

  [[nodiscard]] const DeviceFacts& facts() const { return connection_->device.facts; }
  [[nodiscard]] Kernels& kernels() const { return connection_->kernels; }

  [[nodiscard]] kva_memory memory() const override { return KVA_MEMORY_VULKAN; }
  [[nodiscard]] bool reads_host_memory() const override { return false; }
  [[nodiscard]] kva_buffer import(void* host, int64_t bytes) const override;
  void release(void* handle) const noexcept override;
  [[nodiscard]] std::byte* address(void* handle) const override;
  [[nodiscard]] Range extent(void* handle) const override;
  void copy(const kva_buffer& from, const kva_buffer& to, int64_t bytes,
            void* queue) const override;
  void check_queue(const void* queue) const override;

  [[nodiscard]] int64_t max_groups() const override { return facts().max_groups; }
  void launch(int kernel, int groups, const gpu::AttentionArguments& call,
              const gpu::Submission& to) const override;
  void flush(void* queue) const override;

 private:
  [[nodiscard]] void* try_allocate(int64_t bytes) const override;
  void launch_utility(gpu::Utility kernel, int groups, const void* arguments, size_t bytes,
                      const gpu::Submission& to) const override;
  void clear(const kva_buffer& buffer, int64_t bytes, void* queue) const override;
  void finish(void* queue) const override;

  void* keep(Allocation allocation) const;

  std::shared_ptr<Connection> connection_;
  mutable std::mutex allocations_lock_;
  mutable std::map<void*, Allocation> allocations_;  // by VkBuffer
};

}  // namespace kvattn::vulkan
