// Vulkan-Hpp as this backend uses it: nothing is linked, and every call names its dispatcher.
#pragma once

// A name of our own, since a program may link another release of these headers.
namespace kvattn_vk {}
namespace vk = kvattn_vk;

#define VK_NO_PROTOTYPES
#define VULKAN_HPP_NAMESPACE kvattn_vk
#define VULKAN_HPP_DISPATCH_LOADER_DYNAMIC 1
#define VULKAN_HPP_ENABLE_DYNAMIC_LOADER_TOOL 0
#define VULKAN_HPP_NO_CONSTRUCTORS
#define VULKAN_HPP_NO_DEFAULT_DISPATCHER
#define VULKAN_HPP_NO_SETTERS
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <vulkan/vulkan.hpp>

#include "core/error.h"

namespace kvattn::vulkan {

static_assert(sizeof(void*) == sizeof(vk::DeviceAddress), "pointers hold handles and addresses");

using Dispatch = VULKAN_HPP_DEFAULT_DISPATCHER_TYPE;

inline bool is_out_of_memory(const vk::SystemError& error) {
  const auto result = static_cast<vk::Result>(error.code().value());
  return result == vk::Result::eErrorOutOfDeviceMemory ||
         result == vk::Result::eErrorOutOfHostMemory || result == vk::Result::eErrorTooManyObjects;
}

// Gives Vulkan's errors their statuses.
template <class Call>
auto translated(const char* doing, Call call) {
  try {
    return call();
  } catch (const vk::SystemError& error) {
    fail(is_out_of_memory(error) ? KVA_OUT_OF_MEMORY : KVA_DEVICE_ERROR, "Vulkan failed to ", doing,
         ": ", error.what());
  }
}

}  // namespace kvattn::vulkan
