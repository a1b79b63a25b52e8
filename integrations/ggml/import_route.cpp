#include "import_route.h"

#include <sys/mman.h>

#include <utility>

#include "report.h"

namespace kvattn::ggml {
namespace {

// For a buffer that is imported a tensor at a time. Drivers may allow as few as 4,096 allocations.
constexpr size_t kMostRanges = 1024;

// Never destroyed: hosts free buffers as they exit.
ImportRoute* cpu_route = nullptr;

}  // namespace

ImportRoute* ImportRoute::for_cpu_buffers(const kva_context_options& options) {
  static std::once_flag once;
  std::call_once(once, [&] {
    try {
      cpu_route = new ImportRoute(options);
    } catch (const std::exception& error) {
      say_once(std::string("attention stays on the CPU: ") + error.what());
    }
  });
  return cpu_route;
}

ImportRoute::ImportRoute(const kva_context_options& options) : context_(options) {
  // Metal may refuse memory from malloc.
  void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> mapping(page, [](void* mapped) { munmap(mapped, 1); });
  const kva::Buffer trial(context_, page, 1);
}

void ImportRoute::forget_imports() {
  const std::lock_guard guard(lock_);
  buffers_.clear();
}

void ImportRoute::free_buffer(Buffer* buffer) {
  std::unique_lock guard(cpu_route->lock_);
  const auto host_free = cpu_route->buffers_.at(buffer).host_free;
  cpu_route->buffers_.erase(buffer);
  guard.unlock();
  if (host_free != nullptr) host_free(buffer);
}

ImportRoute::Watched& ImportRoute::watch(Buffer* buffer) {
  const auto [entry, is_new] = buffers_.try_emplace(buffer);
  Watched& watched = entry->second;
  if (!is_new) return watched;
  if (this == cpu_route) watched.host_free = std::exchange(buffer->free, free_buffer);
  // Of a model's weights, attention reads only the sinks.
  if (buffer_usage_(buffer) == BufferUsage::weights) return watched;
  try {
    watched.ranges.emplace_back(context_, static_cast<std::byte*>(buffer_base_(buffer)),
                                buffer_bytes_(buffer));
  } catch (const kva::Error&) {
    // It may be larger than one allocation can be, while each of its tensors is not.
  }
  return watched;
}

const ImportRoute::Range& ImportRoute::range_with(const Tensor& tensor) {
  const Tensor& whole = *storage_of(&tensor);
  auto* start = static_cast<std::byte*>(whole.data);
  const size_t bytes = tensor_bytes_(&whole);
  std::list<Range>& ranges = watch(tensor.buffer).ranges;
  for (const Range& range : ranges) {
    if (start >= range.start && start + bytes <= range.start + range.bytes) return range;
  }
  return ranges.emplace_back(context_, start, bytes);
}

kva_buffer ImportRoute::CallImports::place(const Tensor& tensor) {
  if (tensor.buffer == nullptr) {
    const auto bytes = static_cast<int64_t>(route_.tensor_bytes_(&tensor));
    return temporary_.emplace_back(route_.context_, tensor.data, bytes).at();
  }
  const Range& range = route_.range_with(tensor);
  return range.imported.at(static_cast<std::byte*>(tensor.data) - range.start);
}

ImportRoute::CallImports::~CallImports() {
  // After a failure, part of the call may still be running.
  kva_synchronize(route_.context_.get(), nullptr);
  for (auto& [buffer, watched] : route_.buffers_) {
    if (watched.ranges.size() > kMostRanges) watched.ranges.clear();
  }
}

}  // namespace kvattn::ggml
