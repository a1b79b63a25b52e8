// Rounds a row of Q for an integer multiplier, and estimates what that does to its logits.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

// Rounds each block of a row to the finest step at which its sums cannot overflow.
template <class Dots>
QueryErrors quantize_query(const KeyPipeline& pipeline, const float* row, int padded, float scale,
                           QueryLayout layout, float* out) {
  constexpr float kLimit = Dots::kValues == 4 ? 127 : 32767;
  constexpr float kPlaneRatio = 254;
  const int size = padded / layout.blocks;
  const auto bias = static_cast<float>(Dots::kBiasesLevels ? pipeline.levels.limit : 0);
  std::array<float, kMaxHeadSize / 32> steps{};
  for (int block = 0; block < layout.blocks; ++block, row += size) {
    float step = (greatest_magnitude(row, size) + kTiny) / kLimit;
    F32 sum{};
    F32 squares{};
    for (int i = 0; i < size; i += kLanes) {
      const F32 values = load(row + i) * (1 / step);
      sum += load(row + i);
      squares = mul_add(values, values, squares);
    }
    if (const float length = __builtin_sqrtf(across<add>(squares)[0]); length > pipeline.query_length)
      step *= length / pipeline.query_length;
    steps[block] = step;
    for (int plane = 0; plane < layout.planes; ++plane) {
      float* words = out + plane * layout.plane_stride();
      I32 rounded_sum{};
      for (int i = 0; i < size; i += kLanes) {
        const F32 values = load(row + i) * (1 / step);
        I32 rounded = round_to_ints(values);
        if (plane == 1) rounded = round_to_ints((values - to_float(rounded)) * kPlaneRatio);
        rounded_sum += rounded;
        using Narrow = std::conditional_t<Dots::kValues == 4, LaneBytes, LaneShorts>;
        write(words + (block * size + i) / Dots::kValues, __builtin_convertvector(rounded, Narrow));
      }
      const float value = scale * step / (plane == 1 ? kPlaneRatio : 1);
      write(words + layout.words + 3 * block,
            QueryTerms{value, -bias * across<add>(to_float(rounded_sum))[0] * value,
                       across<add>(sum)[0] * scale});
    }
  }
  // The sum over blocks of (step * K's scale)^2 is at most the product of their 4-norms, squared.
  const float greatest = *std::max_element(steps.begin(), steps.begin() + layout.blocks);
  float powers = 0;
  for (int block = 0; block < layout.blocks; ++block) {
    const float ratio = steps[block] / greatest;
    powers += ratio * ratio * ratio * ratio;
  }
  const float error =
      __builtin_sqrtf(__builtin_sqrtf(powers)) * greatest * __builtin_fabsf(scale) * pipeline.noise;
  return {error, error / kPlaneRatio};
}

}  // namespace
}  // namespace kvattn::cpu
