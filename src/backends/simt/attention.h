// Cuts attention into launches, and issues them.
#pragma once

#include "backends/simt/gpu.h"
#include "core/backend.h"

namespace kvattn::simt {

// With fewer keys, a split would spend more time on Q and its results than on them.
inline constexpr int64_t kLeastSplitKeys = 256;

inline constexpr int64_t kMaxWorkspaceBytes = 16 << 20;

// Throws if no GPU kernel can take the call.
void require_supported(const Problem& problem);

// Whether a tiling is meant for this shape, and fits the device with these formats.
bool suits(const Tiling& tiling, const Problem& problem, const DeviceFacts& device);

Plan plan_attention(const Gpu& gpu, const Problem& problem, int kernel);
Outcome launch_attention(const Gpu& gpu, const Problem& problem, const Plan& plan,
                         const Execution& how);

}  // namespace kvattn::simt
