// Before a kernel is used on a device, it answers a small problem in the same formats. That guards
// against a compiler, a driver or a device that is not what the kernel takes it for.
#pragma once

#include "backends/gpu/attention.h"

namespace kvattn::gpu {

// For the formats, head sizes and options of `like`. If the answer is wrong, it says so on standard
// error.
bool answers_rightly(const Gpu& gpu, const AttentionKernel& kernel, const Problem& like,
                     const char* device_name, const char* variant);

[[noreturn]] void fail_without_kernel(const char* device_name);

}  // namespace kvattn::gpu
