// The part of the vector vocabulary that compilers spell alike for every instruction set.
// Arithmetic, bit operations, comparisons and `mask ? a : b` are the operators themselves.
//
// A file in isa/ sets kLanes, then includes one instruction set's header, which adds the rest.
// Everything has internal linkage, so code built with different flags never shares a symbol.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "formats/scalars.h"

#ifdef KVATTN_UNTUNED  // for builds that only check, where these take most of the compiler's time
#define KVATTN_INLINE inline
#define KVATTN_LAMBDA
#define KVATTN_UNROLL
#else
#define KVATTN_INLINE [[gnu::always_inline]] inline
#define KVATTN_LAMBDA __attribute__((always_inline))
#define KVATTN_UNROLL _Pragma("GCC unroll 32")
#endif

// Picks lanes by constants, which count through `a` and then `b`. GCC 11 lacks the first form.
#if __has_builtin(__builtin_shufflevector)
#define KVATTN_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define KVATTN_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype((a) < (b)){__VA_ARGS__})
#endif

namespace kvattn::cpu {
namespace {

using std::ptrdiff_t;

using F32 [[gnu::vector_size(4 * kLanes)]] = float;
using I32 [[gnu::vector_size(4 * kLanes)]] = int32_t;
using U32 [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using I16 [[gnu::vector_size(4 * kLanes)]] = int16_t;
using U16 [[gnu::vector_size(4 * kLanes)]] = uint16_t;
using I8 [[gnu::vector_size(4 * kLanes)]] = int8_t;
using U8 [[gnu::vector_size(4 * kLanes)]] = uint8_t;
// One for each lane.
using LaneShorts [[gnu::vector_size(2 * kLanes)]] = int16_t;
using LaneBytes [[gnu::vector_size(kLanes)]] = int8_t;

template <int N>
using Count = std::integral_constant<int, N>;

// Calls step(Count<i>) for each i below N.
template <int N, class Step>
KVATTN_INLINE void unroll(Step step) {
  [&]<int... I>(std::integer_sequence<int, I...>) KVATTN_LAMBDA { (step(Count<I>{}), ...); }
  (std::make_integer_sequence<int, N>{});
}

template <class To, class From>
KVATTN_INLINE To as(From bits) {
  return __builtin_bit_cast(To, bits);
}

// Unlike a copy of bytes, a typed store tells the compiler that pointers stay as they are, and a
// typed load keeps to vector registers.
using Unaligned [[gnu::vector_size(4 * kLanes), gnu::aligned(4)]] = float;
KVATTN_INLINE void store(float* to, F32 value) { *reinterpret_cast<Unaligned*>(to) = value; }
KVATTN_INLINE F32 load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }

template <int Lanes>
KVATTN_INLINE void store_first(float* to, F32 value) {
  unroll<Lanes>([&](int lane) KVATTN_LAMBDA { to[lane] = value[lane]; });
}

// The same pointer or offset. The compiler can no longer work out, ahead of a loop, more addresses
// from it than there are registers.
template <class T>
KVATTN_INLINE T opaque(T address) {
  asm volatile("" : "+r"(address));
  return address;
}

KVATTN_INLINE F32 splat(float value) { return value - F32{}; }
KVATTN_INLINE I32 splat(int32_t value) { return value - I32{}; }
KVATTN_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
KVATTN_INLINE F32 to_float(F32 value) { return value; }
KVATTN_INLINE I8 wrapping_add(I8 a, I8 b) { return as<I8>(as<U8>(a) + as<U8>(b)); }
KVATTN_INLINE I32 wrapping_add(I32 a, I32 b) { return as<I32>(as<U32>(a) + as<U32>(b)); }
KVATTN_INLINE F32 abs(F32 value) { return as<F32>(as<I32>(value) & 0x7FFFFFFF); }

KVATTN_INLINE I32 truncate(F32 value) { return __builtin_convertvector(value, I32); }

KVATTN_INLINE F32 square_root(F32 value) {
  std::array<float, kLanes> lanes;
  store(lanes.data(), value);
  for (float& lane : lanes) lane = __builtin_sqrtf(lane);
  return load(lanes.data());
}

// Adding this rounds a small f32 to an integer, which is then in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;

// Lane i is make(i).
template <class Make>
KVATTN_INLINE I32 make_lanes(Make make) {
  return [&]<int... I>(std::integer_sequence<int, I...>) KVATTN_LAMBDA { return I32{make(I)...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

KVATTN_INLINE I32 lane_indices() {
  return make_lanes([](int lane) { return lane; });
}

// Lane i of the result is lane i ^ Distance.
template <int Distance>
KVATTN_INLINE F32 swap_lanes(F32 value) {
  return []<int... I>(F32 v, std::integer_sequence<int, I...>) {
    return KVATTN_SHUFFLE(v, v, (I ^ Distance)...);
  }
  (value, std::make_integer_sequence<int, kLanes>{});
}

// Combines all lanes that are a multiple of Apart apart, and leaves the result in each.
template <auto Combine, int Apart = 1>
KVATTN_INLINE F32 across(F32 value) {
  if constexpr (Apart == kLanes) {
    return value;
  } else {
    value = across<Combine, 2 * Apart>(value);
    return Combine(value, swap_lanes<Apart>(value));
  }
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
    return KVATTN_SHUFFLE(x, y, source(I)...);
  }
  (a, b, std::make_integer_sequence<int, kLanes>{});
}

using Square = std::array<F32, kLanes>;

// Transposes each run of Size lanes.
template <int Distance = 1, size_t Size>
KVATTN_INLINE void transpose(std::array<F32, Size>& square) {
#pragma GCC unroll 16
  for (size_t i = 0; i < Size; ++i) {
    if ((i & Distance) != 0) continue;
    const F32 a = square[i];
    const F32 b = square[i + Distance];
    square[i] = exchange<Distance, 0>(a, b);
    square[i + Distance] = exchange<Distance, 1>(a, b);
  }
  if constexpr (2 * Distance < Size) transpose<2 * Distance>(square);
}

// Lane i of the result combines vectors[i]'s lanes, in the same order for every i. It can be done
// in two stages: a few vectors at a time, and then their results, which each stand for `Each`
// vectors.
template <auto Combine, int Vectors = kLanes, int Each = 1>
KVATTN_INLINE F32 across_each(const F32* vectors) {
  if constexpr (Vectors == Each) {
    return *vectors;
  } else {
    const F32 a = across_each<Combine, Vectors / 2, Each>(vectors);
    const F32 b = across_each<Combine, Vectors / 2, Each>(vectors + Vectors / 2 / Each);
    return Combine(exchange<Vectors / 2, 0>(a, b), exchange<Vectors / 2, 1>(a, b));
  }
}

using Quad = std::array<F32, 4>;

// Lane i of the result combines the lanes of vectors[i % 4].
template <auto Combine>
KVATTN_INLINE F32 across_four(const Quad& vectors) {
  return across<Combine, 4>(across_each<Combine, 4>(vectors.data()));
}

// ---- Dot products ----

inline constexpr int kStrip = 2 * kLanes;  // the lanes of a Tile's strip
inline constexpr int kStepWords = 8;

template <class Sum, int Rows>
using Sums = std::array<std::array<Sum, 2>, Rows>;

// An arithmetic for kernels/multiply.h. Beside these it has kValues, in a word; kCost, the vector
// instructions for a word of one row and vector; and step<Rows>(sums, rows, stride, strip), which
// adds the products of kStepWords words.
struct DotsBase {
  using Sum = I32;
  static constexpr bool kUnsignedRows = false;
  static constexpr bool kBiasesLevels = false;  // by their limit, to make them unsigned

  // A faster Dots with the same sums, for operands whose products at bytes 0 and 1 of all words,
  // and at 2 and 3, add up to an int16.
  using Narrow = void;

  // Gives each sum its own row and lane, if step() keeps them otherwise.
  template <int Rows>
  KVATTN_INLINE static void finish(auto& /*sums*/) {}
};

// A strip is a Tile's words, or an object that makes such words as they are wanted.
template <int Word, class Strip>
KVATTN_INLINE F32 word_of(const Strip& strip, int half) {
  if constexpr (std::is_pointer_v<Strip>) {
    return load(strip + Word * kStrip + half * kLanes);
  } else {
    return strip.template word<Word>(half);
  }
}

template <class Strip>
KVATTN_INLINE void next_step(Strip& strip) {
  if constexpr (std::is_pointer_v<Strip>) {
    strip += kStepWords * kStrip;
  } else {
    strip.advance();
  }
}

// Calls visit(Count<word>, row, half, the row's words, that half of the strip's word).
template <int Rows, int First = 0, int Words = kStepWords, class Visit>
KVATTN_INLINE void for_each_product(const float* rows, ptrdiff_t stride, const auto& strip,
                                    Visit visit) {
  unroll<Words>([&](auto i) KVATTN_LAMBDA {
    const std::array levels{word_of<First + i>(strip, 0), word_of<First + i>(strip, 1)};
    KVATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      visit(Count<First + i>{}, row, 0, rows + row * stride, levels[0]);
      visit(Count<First + i>{}, row, 1, rows + row * stride, levels[1]);
    }
  });
}

// With four lanes, a multiply can take word I from this vector, at lane I % 4.
template <int I>
KVATTN_INLINE F32 four_words(const float* words) {
  F32 four = load(words + I / 4 * 4);
  KVATTN_PIN(four);
  return four;
}

// Word I in every lane.
template <int I>
KVATTN_INLINE F32 splat_word(const float* words) {
  if constexpr (kLanes == 4) return splat(four_words<I>(words)[I % 4]);
  return as<F32>(splat(read<int32_t>(words + I)));
}

}  // namespace
}  // namespace kvattn::cpu
