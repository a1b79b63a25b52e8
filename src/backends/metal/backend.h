// The Metal backend. A Mac has one Apple GPU at most.
#pragma once

#include "core/backend.h"

namespace kvattn::metal {

int device_count();
DeviceListing list_device();
Target target();

std::unique_ptr<Backend> create(const kva_context_options& options);

}  // namespace kvattn::metal
