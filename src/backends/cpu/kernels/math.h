// Exponentials and row reductions.
#pragma once

#include <cfloat>

#include "backends/cpu/kernels.h"

#define KVATTN_UNROLL _Pragma("GCC unroll 32")

namespace kvattn::cpu {
namespace {

// Adding this rounds a small f32 to an integer, which is then in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;

// Minimax fits of (2^f - 1) / f on [-0.5, 0.5]. They give 2^f within 1e-4 and 1e-7.
inline constexpr std::array kRoughExp{0.693282928F, 0.242210969F, 0.0550089309F};
inline constexpr std::array kFineExp{0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151281F,
                                     0.00132647272F};

// e^x = power * (1 + fraction * slope)
struct ExpParts {
  F32 power, fraction, slope;
};

template <const auto& Fit>
KVATTN_INLINE ExpParts exp_parts(F32 x) {
  constexpr float kLog2E = 1.44269504F;
  constexpr float kBiasedRounder = kRounder + 127;
  x = max(splat(-88.0F), x);  // where the exponent field reaches 0
  const F32 rounded = mul_add(x, splat(kLog2E), splat(kBiasedRounder));
  const F32 fraction = mul_add(x, splat(kLog2E), kBiasedRounder - rounded);
  F32 slope = splat(Fit.back());
  KVATTN_UNROLL
  for (size_t i = 2; i <= Fit.size(); ++i)
    slope = mul_add(slope, fraction, splat(Fit[Fit.size() - i]));
  return {as<F32>(as<U32>(rounded) << 23), fraction, slope};
}

// For x <= 0. Exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN.
template <const auto& Fit = kFineExp>
KVATTN_INLINE F32 exp(F32 x) {
  const ExpParts parts = exp_parts<Fit>(x);
  return parts.power * mul_add(parts.fraction, parts.slope, splat(1.0F));
}

// cap * tanh(x / cap), by way of e^y - 1, which keeps its relative accuracy near 0.
KVATTN_INLINE F32 soft_cap(F32 x, float cap) {
  const ExpParts parts = exp_parts<kFineExp>(abs(x) * (-2 / cap));
  const F32 less_one = mul_add(parts.power, parts.fraction * parts.slope, parts.power - 1.0F);
  const F32 magnitude = abs(less_one / (less_one + 2.0F)) * cap;
  return as<F32>(as<I32>(magnitude) | (as<I32>(x) & INT32_MIN));
}

// What to subtract from logits. A row that has seen nothing must not get -inf minus -inf.
KVATTN_INLINE F32 finite_peak(F32 peak) { return max(splat(-FLT_MAX), peak); }

// In every lane. NaN if the row holds one.
KVATTN_INLINE F32 greatest_magnitude(const float* row, int padded) {
  F32 peak{};
  for (int i = 0; i < padded; i += kLanes) peak = max_magnitude(peak, abs(load(row + i)));
  return across<max_magnitude>(peak);
}

}  // namespace
}  // namespace kvattn::cpu
