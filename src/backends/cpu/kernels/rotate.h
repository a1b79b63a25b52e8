// The Hadamard rotation of a row, with the bits that formats/rotation.h gives.
#pragma once

#include "backends/cpu/kernels/math.h"
#include "formats/rotation.h"

namespace kvattn::cpu {
namespace {

template <int Distance = 1>
KVATTN_INLINE F32 butterflies_within(F32 values) {
  if constexpr (Distance == kLanes) {
    return values;
  } else {
    const F32 own = as<F32>(as<I32>(values) ^ (((lane_indices() & Distance) != 0) & INT32_MIN));
    return butterflies_within<2 * Distance>(swap_lanes<Distance>(values) + own);
  }
}

inline void rotate_row(float* row, int count, int width, Direction direction) {
  const float* before = (direction == Direction::forward ? turbo::kS1 : turbo::kS2).data();
  const float* after = (direction == Direction::forward ? turbo::kS2 : turbo::kS1).data();
  for (float* run = row; width != 0 && run < row + count; run += width) {
    for (int i = 0; i < width; i += kLanes)
      store(run + i, butterflies_within(load(run + i) * load(before + i)));
    for (int distance = kLanes; distance < width; distance *= 2) {
      for (int i = 0; i < width; i = (i + kLanes + distance) & ~distance) {
        const F32 a = load(run + i);
        const F32 b = load(run + i + distance);
        store(run + i, a + b);
        store(run + i + distance, a - b);
      }
    }
    const float factor = rotation_factor(width);
    for (int i = 0; i < width; i += kLanes)
      store(run + i, load(run + i) * (factor * load(after + i)));
  }
}

}  // namespace
}  // namespace kvattn::cpu
