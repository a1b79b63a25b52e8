// The system's Vulkan loader, opened on first use, and the devices behind it.
#pragma once

#include "backends/vulkan/api.h"
#include "backends/vulkan/facts.h"

namespace kvattn::vulkan {

struct Adapter {
  vk::PhysicalDevice handle;
  DeviceFacts facts;
};

struct Instance {
  Dispatch dispatch;
  vk::Instance handle;
  std::vector<Adapter> adapters;  // best first
  std::string unavailable;        // why there are none
};

// Never destroyed, since contexts may outlive main.
const Instance& system_instance();

// Throws if there is no loader.
PFN_vkGetInstanceProcAddr system_loader();

DeviceFacts describe(vk::PhysicalDevice device, const Dispatch& dispatch);

}  // namespace kvattn::vulkan
