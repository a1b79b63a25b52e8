// A VkDevice and a queue on it: opened by kvattn, or lent by an engine.
#pragma once

#include "backends/vulkan/instance.h"

namespace kvattn::vulkan {

struct LogicalDevice {
  LogicalDevice(const Instance& instance, const Adapter& adapter);
  explicit LogicalDevice(const kva_vulkan_device& engine);
  LogicalDevice(const LogicalDevice&) = delete;
  LogicalDevice& operator=(const LogicalDevice&) = delete;
  ~LogicalDevice();

  Dispatch dispatch;
  DeviceFacts facts;  // without the features that are not enabled
  vk::PhysicalDevice physical;
  vk::Device handle;
  vk::Queue queue;
  uint32_t queue_family = 0;
  bool is_lent = false;
};

}  // namespace kvattn::vulkan
