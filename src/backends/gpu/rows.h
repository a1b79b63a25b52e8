// Launches the kernels that work row by row.
#pragma once

#include <optional>

#include "backends/gpu/gpu.h"
#include "core/merge.h"

namespace kvattn::gpu {

// To a block format, it first looks for values that cannot be encoded.
void launch_convert(const Gpu& gpu, const View& from, const View& to,
                    std::optional<Direction> rotation, void* queue);

void launch_merge(const Gpu& gpu, const Parts& parts, const kvattn::Destination& destination,
                  void* queue);

}  // namespace kvattn::gpu
