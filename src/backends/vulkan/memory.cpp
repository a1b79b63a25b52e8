#include "backends/vulkan/memory.h"

namespace kvattn::vulkan {
namespace {

using Usage = vk::BufferUsageFlagBits;
using Property = vk::MemoryPropertyFlagBits;

constexpr vk::BufferUsageFlags kCopied = Usage::eTransferSrc | Usage::eTransferDst;
constexpr vk::BufferUsageFlags kOperand =
    kCopied | Usage::eStorageBuffer | Usage::eShaderDeviceAddress;

struct Request {
  int64_t bytes;
  vk::BufferUsageFlags usage;
  vk::MemoryPropertyFlags needed, preferred;
  uint32_t types = ~0U;
  const void* buffer_extension = nullptr;
  const void* memory_extension = nullptr;
};

// Drivers list the plainest and fastest types first.
uint32_t choose_type(const LogicalDevice& device, const Request& request, uint32_t allowed) {
  const auto memory = device.physical.getMemoryProperties(device.dispatch);
  for (const vk::MemoryPropertyFlags wanted :
       {request.needed | request.preferred, request.needed}) {
    for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      const vk::MemoryType& offer = memory.memoryTypes[type];
      if ((allowed >> type & 1) == 0 || (offer.propertyFlags & wanted) != wanted) continue;
      if (static_cast<uint64_t>(request.bytes) > memory.memoryHeaps[offer.heapIndex].size)
        throw vk::OutOfDeviceMemoryError("the heap is smaller than that");
      return type;
    }
  }
  fail(KVA_UNSUPPORTED, device.facts.name, " has no type of memory that suits");
}

Allocation fulfil(const LogicalDevice& device, const Request& request) {
  const Dispatch& dispatch = device.dispatch;
  Allocation made{.end = request.bytes};
  made.buffer = device.handle.createBufferUnique({.pNext = request.buffer_extension,
                                                  .size = static_cast<uint64_t>(request.bytes),
                                                  .usage = request.usage},
                                                 nullptr, dispatch);
  const auto needs = device.handle.getBufferMemoryRequirements(*made.buffer, dispatch);
  if (request.memory_extension != nullptr && needs.size != static_cast<uint64_t>(request.bytes))
    fail(KVA_UNSUPPORTED, device.facts.name, " needs more memory than the pages to be imported");
  const vk::MemoryAllocateFlagsInfo addressed{.pNext = request.memory_extension,
                                              .flags = vk::MemoryAllocateFlagBits::eDeviceAddress};
  made.memory = device.handle.allocateMemoryUnique(
      {.pNext = &addressed,
       .allocationSize = needs.size,
       .memoryTypeIndex = choose_type(device, request, needs.memoryTypeBits & request.types)},
      nullptr, dispatch);
  device.handle.bindBufferMemory(*made.buffer, *made.memory, 0, dispatch);
  return made;
}

}  // namespace

Allocation allocate(const LogicalDevice& device, int64_t bytes, Purpose purpose) {
  if (purpose != Purpose::staging) {
    const auto usage = purpose == Purpose::operands ? kOperand : kCopied | Usage::eUniformBuffer;
    return fulfil(device, {bytes, usage, {}, Property::eDeviceLocal});
  }
  Allocation made = fulfil(
      device,
      {bytes, kCopied, Property::eHostVisible | Property::eHostCoherent, Property::eHostCached});
  made.mapped = static_cast<std::byte*>(
      device.handle.mapMemory(*made.memory, 0, VK_WHOLE_SIZE, {}, device.dispatch));
  return made;
}

// Coherent, so that the host and the device see each other's writes with no flush.
Allocation import_pages(const LogicalDevice& device, void* start, int64_t bytes) {
  constexpr auto kHost = vk::ExternalMemoryHandleTypeFlagBits::eHostAllocationEXT;
  const vk::ExternalMemoryBufferCreateInfo external{.handleTypes = kHost};
  const vk::ImportMemoryHostPointerInfoEXT import{.handleType = kHost, .pHostPointer = start};
  const uint32_t types =
      device.handle.getMemoryHostPointerPropertiesEXT(kHost, start, device.dispatch).memoryTypeBits;
  return fulfil(device, {bytes, kOperand, Property::eHostCoherent, {}, types, &external, &import});
}

}  // namespace kvattn::vulkan
