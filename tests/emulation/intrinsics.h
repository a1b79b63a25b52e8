// x86 intrinsics for processors that lack them: SIMDe's, and the few that Debian 12's SIMDe does
// not have, written from Intel's descriptions.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // or the kernels take minutes longer to compile
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <array>
#include <cmath>
#include <cstring>

#include "formats/scalars.h"

#define KVATTN_PIN(sum)
#define KVATTN_DOT(instruction, registers, intrinsic, sum, a, b) \
  sum = as<I32>(intrinsic(raw(sum), raw(a), raw(b)))

namespace kvattn::emulation {

// Out of line, or the kernels would take very long to compile.
template <class Result, class To, class From, class Vector, class Convert>
[[gnu::noinline]] Result each_lane(const Vector& vector, Convert convert) {
  const auto from = read<std::array<From, 16>>(&vector);
  std::array<To, 16> to{};
  for (int lane = 0; lane < 16; ++lane) to[lane] = static_cast<To>(convert(from[lane]));
  return read<Result>(to.data());
}

template <class Result, class To, class From, class Vector>
Result cast_lanes(const Vector& vector) {
  return each_lane<Result, To, From>(vector, [](From value) { return value; });
}

inline simde__m512 widen_halves(const simde__m256i& halves) {
  return each_lane<simde__m512, float, uint16_t>(halves, from_f16);
}

inline simde__m512i round_lanes(const simde__m512& values) {
  return each_lane<simde__m512i, int32_t, float>(values, [](float value) {
    return std::abs(value) < 0x1p31F ? static_cast<int32_t>(std::nearbyint(value)) : INT32_MIN;
  });
}

}  // namespace kvattn::emulation

// NOLINTBEGIN(clang-diagnostic-reserved-*): Intel's names.

#define _mm512_cvtepi8_epi32 kvattn::emulation::cast_lanes<simde__m512i, int32_t, int8_t>
#define _mm512_cvtepu16_epi32 kvattn::emulation::cast_lanes<simde__m512i, int32_t, uint16_t>
#define _mm512_cvtph_ps kvattn::emulation::widen_halves
#define _mm512_cvtps_epi32 kvattn::emulation::round_lanes
#undef _mm512_madd_epi16  // SIMDe 0.7.4 gives its alias too many arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// NOLINTEND(clang-diagnostic-reserved-*)
