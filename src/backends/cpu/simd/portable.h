// The f32 vocabulary in plain vector expressions, for any processor. It defines each operation
// for the other instruction sets too.
#pragma once

#define KVATTN_PIN(value)

#include "backends/cpu/simd/vectors.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kRegisters = 16;

// a * b + c, with one rounding or two.
KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

// NaN if b is.
KVATTN_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }

// For values without a sign. NaN wins.
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) { return as<I32>(a) > as<I32>(b) ? a : b; }

// Bit i tells whether lane i differs.
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (a[lane] != b[lane] ? 1U : 0U) << lane;
  return bits;
}

KVATTN_INLINE F32 load_bf16(const void* from) {
  using Halves [[gnu::vector_size(2 * kLanes)]] = uint16_t;
  return as<F32>(__builtin_convertvector(read<Halves>(from), U32) << 16);
}

KVATTN_INLINE LaneShorts load_signed_bytes(const void* from) {
  return __builtin_convertvector(read<LaneBytes>(from), LaneShorts);
}

KVATTN_INLINE F32 load_f16(const void* from) {
  const auto bits = as<I32>(load_bf16(from));
  const I32 magnitude = bits >> 3 & 0x0FFFE000;
  const I32 rebias = ((magnitude >= 0x0F800000) & 112 << 23) + (112 << 23);
  const F32 subnormal = to_float(magnitude) * 0x1p-37F;
  const I32 widened = magnitude < 1 << 23 ? as<I32>(subnormal) : magnitude + rebias;
  return as<F32>(widened | (bits & INT32_MIN));
}

}  // namespace
}  // namespace kvattn::cpu
