#include "core/device.h"

#include <cstring>
#include <new>

#include "core/error.h"

namespace kvattn {
namespace {

constexpr std::align_val_t kAlignment{64};

}  // namespace

Device::Memory Device::allocate(int64_t bytes) const {
  void* memory = bytes == 0 ? nullptr : try_allocate(bytes);
  if (bytes != 0 && memory == nullptr) fail(KVA_OUT_OF_MEMORY, "no memory for ", bytes, " bytes");
  return {static_cast<std::byte*>(memory), {this}};
}

void* Device::try_allocate(int64_t bytes) const {
  return operator new(bytes, kAlignment, std::nothrow);
}

void Device::release(std::byte* memory) const noexcept { operator delete(memory, kAlignment); }

void Device::copy(void* to, const void* from, int64_t bytes, void* /*queue*/) const {
  std::memcpy(to, from, bytes);
}

void Device::check_queue(const void* queue) const {
  require(queue == nullptr, "queue is ", queue, ", but this backend has no queues; pass null");
}

void Device::wait(void* /*queue*/, void* /*event*/) const {
  fail(KVA_UNSUPPORTED, "this backend has no events");
}

void Device::signal(void* queue, void* event) const { Device::wait(queue, event); }

}  // namespace kvattn
