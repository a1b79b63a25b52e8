// Launches the kernels that work row by row.
#pragma once

#include "backends/gpu/gpu.h"
#include "core/merge.h"
#include "core/transform.h"

namespace kvattn::gpu {

// To a block format, or with `requires_finite`, it first looks for values that cannot be encoded.
void launch_convert(const Gpu& gpu, const View& from, const View& to, const Transform& transform,
                    const RowLaunch& how);

// As Backend::are_within_bounds and Backend::store.
bool launch_bounds_check(const Gpu& gpu, std::span<const Bounded> all, void* queue);
void launch_store(const Gpu& gpu, std::span<const Storing> all, std::span<void* const> pages,
                  void* queue);

void launch_merge(const Gpu& gpu, const Parts& parts, const kvattn::Destination& destination,
                  void* queue);

}  // namespace kvattn::gpu
