// Exponentials and row reductions.
#pragma once

#include <cfloat>

#include "backends/cpu/kernels.h"

namespace kvattn::cpu {
namespace {

using VectorPair = std::array<F32, 2>;

KVATTN_INLINE VectorPair load_pair(const float* from) { return {load(from), load(from + kLanes)}; }

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

// Coefficients come lowest power first.
template <const auto& Coefficients>
KVATTN_INLINE F32 polynomial(F32 x) {
  F32 sum = splat(Coefficients.back());
  KVATTN_UNROLL
  for (size_t i = 2; i <= Coefficients.size(); ++i)
    sum = mul_add(sum, x, splat(Coefficients[Coefficients.size() - i]));
  return sum;
}

// A minimax fit of (2^f - 1) / f on [-0.5, 0.5], which gives 2^f within 1e-7.
inline constexpr std::array kFineExp{0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151281F,
                                     0.00132647272F};

// e^x = power * (1 + fraction * slope)
struct ExpParts {
  F32 power, fraction, slope;
};

KVATTN_INLINE ExpParts exp_parts(F32 x) {
  constexpr float kBiasedRounder = kRounder + 127;
  x = max(splat(-88.0F), x);  // where the exponent field reaches 0
  const F32 rounded = mul_add(x, splat(kLog2E), splat(kBiasedRounder));
  const F32 fraction = mul_add(x, splat(kLog2E), kBiasedRounder - rounded);
  return {as<F32>(as<U32>(rounded) << 23), fraction, polynomial<kFineExp>(fraction)};
}

// For x <= 88. Exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN.
KVATTN_INLINE F32 exp(F32 x) {
  const ExpParts parts = exp_parts(x);
  return parts.power * mul_add(parts.fraction, parts.slope, splat(1.0F));
}

// cap * tanh(x / cap), by way of e^y - 1, which keeps its relative accuracy near 0.
KVATTN_INLINE F32 soft_cap(F32 x, float cap) {
  const ExpParts parts = exp_parts(abs(x) * (-2 / cap));
  const F32 less_one = mul_add(parts.power, parts.fraction * parts.slope, parts.power - 1.0F);
  const F32 magnitude = abs(less_one / (less_one + 2.0F)) * cap;
  return as<F32>(as<I32>(magnitude) | (as<I32>(x) & INT32_MIN));
}

// What to subtract from logits. A row that has seen nothing must not get -inf minus -inf.
KVATTN_INLINE F32 finite_peak(F32 peak) { return max(splat(-FLT_MAX), peak); }

// Of what passes through each lane. NaN wins.
KVATTN_INLINE F32 greatest_magnitudes(const float* row, int padded) {
  VectorPair peaks{};
  for (int i = 0; i < padded; i += 2 * kLanes) {
    peaks = {max_magnitude(peaks[0], abs(load(row + i))),
             max_magnitude(peaks[1], abs(load(row + i + kLanes)))};
  }
  return max_magnitude(peaks[0], peaks[1]);
}

inline float greatest_magnitude(const float* row, int padded) {
  return across<max_magnitude>(greatest_magnitudes(row, padded))[0];
}

// The least divisor, so that rows of zeros need no branch. Its inverse times 2^19 is finite.
inline constexpr float kTiny = 1e-32F;

}  // namespace
}  // namespace kvattn::cpu
