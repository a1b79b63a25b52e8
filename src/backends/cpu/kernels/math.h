// What kernels share: exponentials, reductions, dither and the loop over rows.
#pragma once

#include <cfloat>

#include "backends/cpu/kernels.h"

namespace kvattn::cpu {
namespace {

using VectorPair = std::array<F32, 2>;

KVATTN_INLINE VectorPair load_pair(const float* from) { return {load(from), load(from + kLanes)}; }

KVATTN_INLINE Quad load_quad(const float* from) {
  return {load(from), load(from + kLanes), load(from + 2 * kLanes), load(from + 3 * kLanes)};
}

inline constexpr float kLog2E = 1.44269504F;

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

// The same within 1.1e-4, for weights that will be rounded to integers.
inline constexpr std::array kCoarseExp{0.693282928F, 0.242210959F, 0.0550089300F};

// e^x = power * (1 + fraction * slope)
struct ExpParts {
  F32 power, fraction, slope;
};

template <const auto& Fit = kFineExp>
KVATTN_INLINE ExpParts exp_parts(F32 x) {
  constexpr float kBiasedRounder = kRounder + 127;
  x = max(splat(-88.0F), x);  // where the exponent field reaches 0
  const F32 rounded = mul_add(x, splat(kLog2E), splat(kBiasedRounder));
  const F32 fraction = mul_add(x, splat(kLog2E), kBiasedRounder - rounded);
  return {as<F32>(as<U32>(rounded) << 23), fraction, polynomial<Fit>(fraction)};
}

// For x <= 88. Exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN.
template <const auto& Fit = kFineExp>
KVATTN_INLINE F32 exp(F32 x) {
  const ExpParts parts = exp_parts<Fit>(x);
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
KVATTN_INLINE F32 finite_max(F32 row_max) { return max(splat(-FLT_MAX), row_max); }

// NaN wins.
inline float greatest_magnitude(const float* row, int padded) {
  VectorPair greatest{};
  for (int i = 0; i < padded; i += 2 * kLanes) {
    greatest = {max_magnitude(greatest[0], abs(load(row + i))),
                max_magnitude(greatest[1], abs(load(row + i + kLanes)))};
  }
  return across<max_magnitude>(max_magnitude(greatest[0], greatest[1]))[0];
}

// Offsets to add before rounding, so that equal values do not all err the same way. They are spread
// evenly between -1/2 and 1/2, with neighbours far apart.
template <int Size>
alignas(kCacheLine) inline constexpr auto kDither = [] {
  constexpr int kStride = static_cast<int>(Size * 0.618) | 1;
  std::array<float, Size> offsets{};
  for (int i = 0; i < Size; ++i)
    offsets[i] = (static_cast<float>(i * kStride % Size) + 0.5F) / Size - 0.5F;
  return offsets;
}();

// Calls run(Count<n>, first, count) until `rows` are done: `count` of them, n at a time. Most is 4
// or 8. Kernels for one or two rows wait on their loads, so five and six rows begin with three.
template <int Most, class Run>
KVATTN_INLINE void for_row_shares(int rows, Run run) {
  int first = rows / Most * Most;
  if (Most == 4 && first > 0 && (rows % 4 == 1 || rows % 4 == 2)) first -= 4;
  if (first > 0) run(Count<Most>{}, 0, first);
  while (first < rows) {
    const int left = rows - first;
    const int share = left == 5 || left == 6 ? 3 : std::min(left, 4);
    switch (share) {
      case 1: run(Count<1>{}, first, 1); break;
      case 2: run(Count<2>{}, first, 2); break;
      case 3: run(Count<3>{}, first, 3); break;
      default:
        if constexpr (Most > 4) run(Count<4>{}, first, 4);
        break;
    }
    first += share;
  }
}

// The first plane of bytes has this many times the step of the second.
inline constexpr float kPlaneRatio = 254;

// The least divisor, so that rows of zeros need no branch. Its inverse times 2^19 is finite.
inline constexpr float kTiny = 1e-32F;

}  // namespace
}  // namespace kvattn::cpu
