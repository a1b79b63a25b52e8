// Sends attention over host memory to a Vulkan device, which imports that memory without a copy.
#pragma once

#include <kvattn/kvattn.hpp>

#include <list>
#include <map>
#include <mutex>

#include "host.h"

namespace kvattn::ggml {

// One for the process, so that a buffer is imported once however many backends read it.
class VulkanRoute {
 public:
  // Null, after saying why, if the device cannot serve. The first call's options hold.
  static VulkanRoute* get(const kva_context_options& options);

  [[nodiscard]] const kva::Context& context() const { return context_; }

  // Keeps a call's operands on the device until the call has finished.
  class Visit {
   public:
    explicit Visit(VulkanRoute& route) : route_(route), turn_(route.lock_) {}
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    kva_buffer place(const Tensor& tensor);

   private:
    VulkanRoute& route_;
    std::lock_guard<std::mutex> turn_;
    std::list<kva::Buffer> passing_;  // of tensors in no buffer, whose end we would not hear of
  };

 private:
  struct Range {
    Range(const kva::Context& context, std::byte* first, size_t size)
        : start(first), bytes(size), imported(context, first, static_cast<int64_t>(size)) {}

    std::byte* start;
    size_t bytes;
    kva::Buffer imported;
  };

  // Importing pins pages, which is slow, so a range stays until the host frees its buffer.
  struct Watched {
    void (*host_free)(Buffer*);
    std::list<Range> ranges;
  };

  explicit VulkanRoute(const kva_context_options& options);
  static void free_buffer(Buffer* buffer);
  Watched& watch(Buffer* buffer);
  const Range& range_with(const Tensor& tensor);

  void* (*buffer_base_)(Buffer*) = HostFunction("ggml_backend_buffer_get_base");
  size_t (*buffer_bytes_)(Buffer*) = HostFunction("ggml_backend_buffer_get_size");
  size_t (*tensor_bytes_)(const Tensor*) = HostFunction("ggml_nbytes");
  kva::Context context_;
  std::mutex lock_;
  std::map<Buffer*, Watched> buffers_;
};

}  // namespace kvattn::ggml
