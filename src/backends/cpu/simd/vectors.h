// The part of the vector vocabulary that compilers spell alike for every instruction set.
// Arithmetic, bit operations, comparisons and `mask ? a : b` are the operators themselves.
//
// A file in isa/ sets kLanes, then includes one instruction set's header, which adds the rest.
// Everything has internal linkage, so code built with different flags never shares a symbol.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "formats/scalars.h"

#define KVATTN_INLINE [[gnu::always_inline]] inline

namespace kvattn::cpu {
namespace {

using F32 [[gnu::vector_size(4 * kLanes)]] = float;
using I32 [[gnu::vector_size(4 * kLanes)]] = int32_t;
using U32 [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using I16 [[gnu::vector_size(4 * kLanes)]] = int16_t;

template <class To, class From>
KVATTN_INLINE To as(From bits) {
  return __builtin_bit_cast(To, bits);
}

// Unlike a copy of bytes, a typed store tells the compiler that pointers stay as they are.
KVATTN_INLINE void store(float* to, F32 value) {
  using Unaligned [[gnu::vector_size(4 * kLanes), gnu::aligned(4)]] = float;
  *reinterpret_cast<Unaligned*>(to) = value;
}
KVATTN_INLINE F32 load(const float* from) { return read<F32>(from); }

KVATTN_INLINE F32 splat(float value) { return value - F32{}; }
KVATTN_INLINE I32 splat(int32_t value) { return value - I32{}; }
KVATTN_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
KVATTN_INLINE F32 abs(F32 value) { return as<F32>(as<I32>(value) & 0x7FFFFFFF); }

KVATTN_INLINE I32 lane_indices() {
  return []<int... I>(std::integer_sequence<int, I...>) { return I32{I...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is lane i ^ Distance.
template <int Distance>
KVATTN_INLINE F32 swap_lanes(F32 value) {
  return []<int... I>(F32 v, std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(v, v, (I ^ Distance)...);
  }
  (value, std::make_integer_sequence<int, kLanes>{});
}

// Combines all lanes, and leaves the result in each.
template <auto Combine, int Distance = kLanes / 2>
KVATTN_INLINE F32 across(F32 value) {
  value = Combine(value, swap_lanes<Distance>(value));
  if constexpr (Distance > 1) value = across<Combine, Distance / 2>(value);
  return value;
}

KVATTN_INLINE F32 add(F32 a, F32 b) { return a + b; }

// One step of a transposition, with shuffles that stay cheap on every target: first within each
// 128 bits, then among them. Each lane index bit trades places with one vector index bit.
template <int Distance, int Half>
KVATTN_INLINE F32 exchange(F32 a, F32 b) {
  return []<int... I>(F32 x, F32 y, std::integer_sequence<int, I...>) {
    constexpr auto source = [](int lane) {
      if (Distance < 4) return (lane & 2) / 2 * kLanes + (lane & ~3) + (lane & 1) * 2 + Half;
      return ((lane & Distance) != 0 ? kLanes : 0) + (lane & ~Distance) + Half * Distance;
    };
    return __builtin_shufflevector(x, y, source(I)...);
  }
  (a, b, std::make_integer_sequence<int, kLanes>{});
}

using Square = std::array<F32, kLanes>;

template <int Distance = 1>
KVATTN_INLINE void transpose(Square& square) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & Distance) != 0) continue;
    const F32 a = square[i];
    const F32 b = square[i + Distance];
    square[i] = exchange<Distance, 0>(a, b);
    square[i + Distance] = exchange<Distance, 1>(a, b);
  }
  if constexpr (2 * Distance < kLanes) transpose<2 * Distance>(square);
}

// Lane i of the result is the sum of vectors[i]'s lanes, added in the same order for every i.
template <int Count = kLanes>
KVATTN_INLINE F32 sum_each(const F32* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const F32 a = sum_each<Count / 2>(vectors);
    const F32 b = sum_each<Count / 2>(vectors + Count / 2);
    return exchange<Count / 2, 0>(a, b) + exchange<Count / 2, 1>(a, b);
  }
}

}  // namespace
}  // namespace kvattn::cpu
