// The CUDA and HIP backends. They share everything but their module.
#pragma once

#include "core/backend.h"

namespace kvattn::simt {

int device_count(kva_backend backend);
DeviceListing list_device(kva_backend backend, int index);

int target_count();
Target target(int index);

std::unique_ptr<Backend> create(const kva_context_options& options);

}  // namespace kvattn::simt
