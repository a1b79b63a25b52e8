// Rounds a row of Q for an integer multiplier, and estimates what that does to its logits.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

inline float four_norm(std::span<const float> values) {
  if (values.size() == 1) return values[0];
  const float greatest = std::ranges::max(values);
  float powers = 0;
  for (const float value : values) {
    const float ratio = value / greatest;
    powers += ratio * ratio * ratio * ratio;
  }
  return __builtin_sqrtf(__builtin_sqrtf(powers)) * greatest;
}

// From each lane's sum of values, and of their magnitudes.
KVATTN_INLINE float greatest_reach(I32 sums, F32 magnitudes) {
  const F32 signed_sums = across<add, 4>(to_float(sums));
  const F32 all = across<add, 4>(magnitudes);
  const auto reach = [&](int i) KVATTN_LAMBDA {
    return all[i] + all[i + 1] + __builtin_fabsf(signed_sums[i] + signed_sums[i + 1]);
  };
  return std::max(reach(0), reach(2)) / 2;
}

// Rounds each block of a row to the finest step at which its sums cannot overflow.
template <class Dots>
QueryErrors quantize_query(const KeyPipeline& pipeline, const float* row, int padded, float scale,
                           QueryLayout layout, float* out) {
  constexpr float kLimit = Dots::kValues == 4 ? 127 : 32767;
  constexpr int kPlanes = Dots::kValues == 4 ? 2 : 1;
  const int size = padded / layout.blocks;
  const float inverse_length = 1 / pipeline.query_length;
  std::array<float, kMaxHeadSize / 32> steps;
  float most_lost = 1;
  for (int block = 0; block < layout.blocks; ++block, row += size) {
    const float greatest = greatest_magnitude(row, size) + kTiny;
    F32 sum{};
    F32 squares{};
    for (int i = 0; i < size; i += kLanes) {
      const F32 values = load(row + i) * (1 / greatest);
      sum += load(row + i);
      squares = mul_add(values, values, squares);
    }
    const float length = __builtin_sqrtf(across<add>(squares)[0]);
    const float step = greatest * std::max(1 / kLimit, length * inverse_length);
    steps[block] = step;
    for (int plane = 0; plane < kPlanes; ++plane) {
      float* words = out + plane * layout.plane_stride();
      I32 rounded_sum{};
      F32 magnitudes{};
      F32 lost{};
      for (int i = 0; i < size; i += kLanes) {
        const F32 values = load(row + i) * (1 / step);
        I32 rounded = round_to_ints(values);
        if (plane == 1) rounded = round_to_ints((values - to_float(rounded)) * kPlaneRatio);
        rounded_sum += rounded;
        magnitudes += abs(to_float(rounded));
        lost += rounded == 0 ? abs(values) : 0;
        using Narrow = std::conditional_t<Dots::kValues == 4, LaneBytes, LaneShorts>;
        write(words + (block * size + i) / Dots::kValues, __builtin_convertvector(rounded, Narrow));
      }
      if (kPlanes == 2 && plane == 0) most_lost = std::max(most_lost, across<add>(lost)[0]);
      const float value = scale * step / (plane == 1 ? kPlaneRatio : 1);
      const float offset = -pipeline.code_bias * across<add>(to_float(rounded_sum))[0];
      write(words + layout.words + kQueryTerms * block,
            QueryTerms{value, offset * value, across<add>(sum)[0] * scale,
                       kPlanes == 2 ? greatest_reach(rounded_sum, magnitudes) : 0});
    }
  }
  // The sum over blocks of (step * K's scale)^2 is at most the product of their 4-norms, squared.
  const float error =
      four_norm(std::span(steps).first(layout.blocks)) * __builtin_fabsf(scale) * pipeline.noise;
  // Values that round to 0 do not err at random: a key that resembles Q misses them all.
  return {error * most_lost, error / kPlaneRatio};
}

}  // namespace
}  // namespace kvattn::cpu
