// The Vulkan backend.
#pragma once

#include "core/backend.h"

namespace kvattn::vulkan {

int device_count();
DeviceListing list_device(int index);

int target_count();
Target target(int index);

std::unique_ptr<Backend> create(const kva_context_options& options);

}  // namespace kvattn::vulkan
