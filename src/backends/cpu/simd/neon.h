// AArch64's NEON, with dotprod and i8mm if the file is built for them. portable.h and avx2.h
// define the operations.
#pragma once

#include <arm_neon.h>

#include "backends/cpu/simd/vectors.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kRegisters = 32;

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
KVATTN_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) { return as<F32>(vmaxq_s32(as<I32>(a), as<I32>(b))); }
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return vaddvq_s32((a != b) & I32{1, 2, 4, 8});
}
KVATTN_INLINE F32 load_f16(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(vshll_n_u16(read<uint16x4_t>(from), 16));
}
KVATTN_INLINE LaneShorts load_signed_bytes(const void* from) {
  return as<LaneShorts>(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}
KVATTN_INLINE F32 splat_f16(const void* from) {
  return vcvt_f32_f16(as<float16x4_t>(vdup_n_u16(read<uint16_t>(from))));
}
KVATTN_INLINE F32 low_f16(U32 words) { return vcvt_f32_f16(as<float16x4_t>(vmovn_u32(words))); }

template <auto Fit>
KVATTN_INLINE F32 exp2_by(F32 x) {
  x = max(splat(-127.0F), x);
  const F32 whole = vrndmq_f32(x);
  return Fit(x - whole) * power_of_two(whole);
}

KVATTN_INLINE I16 round_to_shorts(F32 a, F32 b) {
  return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b));
}

KVATTN_INLINE U32 join_halves(U32 low, U32 high) { return vbslq_u32(U32{} + 0xFFFF, low, high); }

// ---- Moving bytes ----

template <int Bytes>
KVATTN_INLINE I8 repeat_bytes(const void* from) {
  if constexpr (Bytes == 4) return as<I8>(splat(read<int32_t>(from)));
  if constexpr (Bytes == 8) return as<I8>(vdupq_n_s64(read<int64_t>(from)));
  if constexpr (Bytes == 16) return read<I8>(from);
}

KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return vqtbl1q_s8(table, as<uint8x16_t>(indices));
}

KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  return read<F32>(rows[0] + offset);
}

inline constexpr bool kHasPartialLoads = false;
KVATTN_INLINE F32 load_part(const std::byte* /*from*/, int /*bytes*/) { __builtin_trap(); }

template <int Half>
KVATTN_INLINE I8 zip_bytes(const std::byte* a, const std::byte* b) {
  return Half == 0 ? vzip1q_s8(read<I8>(a), read<I8>(b)) : vzip2q_s8(read<I8>(a), read<I8>(b));
}
template <int Half>
KVATTN_INLINE I16 widen(I8 bytes) {
  return Half == 0 ? vmovl_s8(vget_low_s8(bytes)) : vmovl_high_s8(bytes);
}

template <int Part, bool Signed>
KVATTN_INLINE I32 spread_bytes(const Places<1>& from) {
  const I16 shorts = widen<Part / 2>(read<I8>(from[0]));
  return Part % 2 == 0 ? vmovl_s16(vget_low_s16(shorts)) : vmovl_high_s16(shorts);
}
template <int Part, bool Signed>
KVATTN_INLINE I16 spread_bytes(const Places<2>& from) {
  return widen<Part % 2>(zip_bytes<Part / 2>(from[0], from[1]));
}
template <int Part, bool Signed>
KVATTN_INLINE I8 spread_bytes(const Places<4>& from) {
  const auto first = as<I16>(zip_bytes<Part / 2>(from[0], from[1]));
  const auto second = as<I16>(zip_bytes<Part / 2>(from[2], from[3]));
  return as<I8>(Part % 2 == 0 ? vzip1q_s16(first, second) : vzip2q_s16(first, second));
}

template <class Vector>
KVATTN_INLINE Vector add_where(Vector units, UnitOf<Vector> value, Vector source, Vector bit) {
  return units + (((source & bit) != 0) & value);
}

inline constexpr bool kHasWideLookUp = false;

template <int Entries>
KVATTN_INLINE F32 look_up(const float* table, I32 indices) {
  const auto bytes = as<uint8x16_t>((indices & (Entries - 1)) * 0x04040404 + 0x03020100);
  const auto* entries = reinterpret_cast<const uint8_t*>(table);
  if constexpr (Entries <= 8) return as<F32>(vqtbl2q_u8(vld1q_u8_x2(entries), bytes));
  return as<F32>(vqtbl4q_u8(vld1q_u8_x4(entries), bytes));
}

// ---- Dot products; short_dots.h explains the structs ----

// Widening multiplies, whose neighbouring sums are joined only at the end.
struct ShortDots {
  using Levels = I16;
  using Sum = std::array<I32, 2>;
  static constexpr int kVectors = 1;

  KVATTN_INLINE static I16 arrange(I16 multipliers) { return multipliers; }
  KVATTN_INLINE static Sum step(const std::array<Levels, kVectors>& levels,
                                const float* multipliers, Sum sum) {
    const auto pairs = as<I16>(splat(read<int32_t>(multipliers)));
    return {vmlal_s16(sum[0], vget_low_s16(levels[0]), vget_low_s16(pairs)),
            vmlal_high_s16(sum[1], levels[0], pairs)};
  }
  KVATTN_INLINE static I32 total(Sum sum) { return vpaddq_s32(sum[0], sum[1]); }
};

#if defined(__ARM_FEATURE_DOTPROD) && !defined(KVATTN_PLAIN_NEON)

inline constexpr bool kHasByteDots = true;
inline constexpr int kByteBias = 128;  // dotprod cannot mix signed bytes with unsigned ones

KVATTN_INLINE I32 dot_add(U32 a, I8 b, I32 sum) {
  return as<I32>(vdotq_u32(as<U32>(sum), as<uint8x16_t>(a), as<uint8x16_t>(b)));
}

// Splits each multiplier in two signed bytes, low + 256 * high, which loses nothing.
struct NarrowDots {
  using Levels = I8;
  using Sum = std::array<I32, 2>;
  static constexpr int kVectors = 2;

  // Eight low bytes, then eight high ones.
  KVATTN_INLINE static I16 arrange(I16 multipliers) {
    return as<I16>(vrshrn_high_n_s16(vmovn_s16(multipliers), multipliers, 8));
  }

#ifdef __ARM_FEATURE_MATMUL_INT8
  // A matrix product takes two lanes' levels, and gives their low sums and then their high ones.
  KVATTN_INLINE static Sum step(const std::array<Levels, kVectors>& levels,
                                const float* multipliers, Sum sum) {
    const auto halves = read<I8>(multipliers);
    const auto first = as<I32>(levels[0]);
    const auto second = as<I32>(levels[1]);
    return {vmmlaq_s32(sum[0], halves, as<I8>(vzip1q_s32(first, second))),
            vmmlaq_s32(sum[1], halves, as<I8>(vzip2q_s32(first, second)))};
  }
  KVATTN_INLINE static I32 total(Sum sum) {
    return vcombine_s32(vget_low_s32(sum[0]), vget_low_s32(sum[1])) +
           vcombine_s32(vget_high_s32(sum[0]), vget_high_s32(sum[1])) * 256;
  }
#else
  KVATTN_INLINE static Sum step(const std::array<Levels, kVectors>& levels,
                                const float* multipliers, Sum sum) {
    const auto halves = read<I8>(multipliers);
    return {vdotq_laneq_s32(vdotq_laneq_s32(sum[0], levels[0], halves, 0), levels[1], halves, 1),
            vdotq_laneq_s32(vdotq_laneq_s32(sum[1], levels[0], halves, 2), levels[1], halves, 3)};
  }
  KVATTN_INLINE static I32 total(Sum sum) { return sum[0] + sum[1] * 256; }
#endif
};

#else

inline constexpr bool kHasByteDots = false;
inline constexpr int kByteBias = 0;
KVATTN_INLINE I32 dot_add(U32 /*a*/, I8 /*b*/, I32 /*sum*/) { __builtin_trap(); }
using NarrowDots = ShortDots;

#endif

}  // namespace
}  // namespace kvattn::cpu
