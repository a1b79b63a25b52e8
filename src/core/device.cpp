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
  return {memory, {this}};
}

void* Device::try_allocate(int64_t bytes) const {
  return operator new(bytes, kAlignment, std::nothrow);
}

kva_buffer Device::import(void* /*host*/, int64_t /*bytes*/) const {
  fail(KVA_UNSUPPORTED, "only a Vulkan or Metal context imports memory");
}

void Device::release(void* handle) const noexcept { operator delete(handle, kAlignment); }

void Device::copy(const kva_buffer& from, const kva_buffer& to, int64_t bytes,
                  void* /*queue*/) const {
  std::memcpy(address(to.handle) + to.offset, address(from.handle) + from.offset, bytes);
}

void Device::check_queue(const void* queue) const {
  require(queue == nullptr, "queue is ", queue, ", but this backend has no queues; pass null");
}

void Device::wait(void* /*queue*/, void* /*event*/) const {
  fail(KVA_UNSUPPORTED, "this backend has no events");
}

void Device::signal(void* queue, void* event) const { Device::wait(queue, event); }

}  // namespace kvattn
