#include "vulkan_route.h"

#include <utility>

#include "report.h"

namespace kvattn::ggml {
namespace {

// For a buffer that is imported a tensor at a time. Drivers may allow as few as 4,096 allocations.
constexpr size_t kMostRanges = 1024;

// Never destroyed: hosts free buffers as they exit.
VulkanRoute* route = nullptr;

}  // namespace

VulkanRoute* VulkanRoute::get(const kva_context_options& options) {
  static std::once_flag once;
  std::call_once(once, [&] {
    try {
      route = new VulkanRoute(options);
    } catch (const std::exception& error) {
      say_once(std::string("attention stays on the CPU: ") + error.what());
    }
  });
  return route;
}

VulkanRoute::VulkanRoute(const kva_context_options& options) : context_(options) {
  std::vector<std::byte> memory(1);
  const kva::Buffer trial(context_, memory.data(), 1);
}

void VulkanRoute::free_buffer(Buffer* buffer) {
  std::unique_lock guard(route->lock_);
  const auto host_free = route->buffers_.at(buffer).host_free;
  route->buffers_.erase(buffer);
  guard.unlock();
  if (host_free != nullptr) host_free(buffer);
}

VulkanRoute::Watched& VulkanRoute::watch(Buffer* buffer) {
  const auto [entry, is_new] = buffers_.try_emplace(buffer);
  Watched& watched = entry->second;
  if (!is_new) return watched;
  watched.host_free = std::exchange(buffer->free, free_buffer);
  try {
    watched.ranges.emplace_back(context_, static_cast<std::byte*>(buffer_base_(buffer)),
                                buffer_bytes_(buffer));
  } catch (const kva::Error&) {
    // It may be larger than one allocation can be, while each of its tensors is not.
  }
  return watched;
}

const VulkanRoute::Range& VulkanRoute::range_with(const Tensor& tensor) {
  const Tensor& whole = tensor.view_source != nullptr ? *tensor.view_source : tensor;
  auto* start = static_cast<std::byte*>(whole.data);
  const size_t bytes = tensor_bytes_(&whole);
  std::list<Range>& ranges = watch(tensor.buffer).ranges;
  for (const Range& range : ranges) {
    if (start >= range.start && start + bytes <= range.start + range.bytes) return range;
  }
  return ranges.emplace_back(context_, start, bytes);
}

kva_buffer VulkanRoute::Visit::place(const Tensor& tensor) {
  if (tensor.buffer == nullptr) {
    const auto bytes = static_cast<int64_t>(route_.tensor_bytes_(&tensor));
    return passing_.emplace_back(route_.context_, tensor.data, bytes).at();
  }
  const Range& range = route_.range_with(tensor);
  return range.imported.at(static_cast<std::byte*>(tensor.data) - range.start);
}

VulkanRoute::Visit::~Visit() {
  // After a failure, part of the call may still be running.
  kva_synchronize(route_.context_.get(), nullptr);
  for (auto& [buffer, watched] : route_.buffers_) {
    if (watched.ranges.size() > kMostRanges) watched.ranges.clear();
  }
}

}  // namespace kvattn::ggml
