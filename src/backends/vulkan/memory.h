// Buffers, each with memory of its own.
#pragma once

#include "backends/vulkan/device.h"

namespace kvattn::vulkan {

struct Allocation {
  vk::UniqueDeviceMemory memory;
  vk::UniqueBuffer buffer;
  int64_t begin = 0, end = 0;  // the bytes that were asked for; an import also has their neighbours
  std::byte* mapped = nullptr;  // only for staging
};

enum class Purpose { operands, arguments, staging };

Allocation allocate(const LogicalDevice& device, int64_t bytes, Purpose purpose);

// Both the start and the size are multiples of the device's import_alignment.
Allocation import_pages(const LogicalDevice& device, void* start, int64_t bytes);

}  // namespace kvattn::vulkan
