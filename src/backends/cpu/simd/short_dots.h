// How decode multiplies levels from the cache by int16 values of Q or weights, where dot_add takes
// int16. Each lane of a step sums a few of its own levels times multipliers that all lanes share.
#pragma once

namespace kvattn::cpu {
namespace {

struct ShortDots {
  using Levels = I16;
  using Sum = I32;
  static constexpr int kVectors = 1;  // of levels in a step

  // Puts multipliers in the form that step() reads.
  KVATTN_INLINE static I16 arrange(I16 multipliers) { return multipliers; }
  KVATTN_INLINE static Sum step(const std::array<Levels, kVectors>& levels,
                                const float* multipliers, Sum sum) {
    return dot_add(levels[0], as<I16>(splat(read<int32_t>(multipliers))), sum);
  }
  KVATTN_INLINE static I32 total(Sum sum) { return sum; }
};

// For levels that fit a byte.
using NarrowDots = ShortDots;

}  // namespace
}  // namespace kvattn::cpu
