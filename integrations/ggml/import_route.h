// Sends attention over host memory to a Vulkan or Metal device, which imports that memory without a
// copy.
#pragma once

#include <kvattn/kvattn.hpp>

#include <list>
#include <map>
#include <mutex>

#include "host.h"

namespace kvattn::ggml {

// Backends share one, so that a buffer is imported once however many of them read it.
class ImportRoute {
 public:
  // The one for the CPU's buffers, which hears when each is freed. Null, after saying why, if the
  // device cannot serve. The first call's options hold.
  static ImportRoute* for_cpu_buffers(const kva_context_options& options);

  // Any other must be told to forget its imports whenever the host makes a new buffer.
  explicit ImportRoute(const kva_context_options& options);
  void forget_imports();

  [[nodiscard]] const kva::Context& context() const { return context_; }

  // Keeps a call's operands on the device until the call has finished.
  class Visit {
   public:
    explicit Visit(ImportRoute& route) : route_(route), turn_(route.lock_) {}
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    kva_buffer place(const Tensor& tensor);

   private:
    ImportRoute& route_;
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

  static void free_buffer(Buffer* buffer);
  Watched& watch(Buffer* buffer);
  const Range& range_with(const Tensor& tensor);

  void* (*buffer_base_)(Buffer*) = HostFunction("ggml_backend_buffer_get_base");
  size_t (*buffer_bytes_)(Buffer*) = HostFunction("ggml_backend_buffer_get_size");
  BufferUsage (*buffer_usage_)(Buffer*) = HostFunction("ggml_backend_buffer_get_usage");
  size_t (*tensor_bytes_)(const Tensor*) = HostFunction("ggml_nbytes");
  kva::Context context_;
  std::mutex lock_;
  std::map<Buffer*, Watched> buffers_;
};

}  // namespace kvattn::ggml
