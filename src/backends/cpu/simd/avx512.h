// AVX-512 (F, BW, DQ, VL), with VNNI if kVnni. portable.h and avx2.h define the operations.
#pragma once

#include "backends/cpu/simd/x86.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kRegisters = 32;

KVATTN_INLINE __m512i raw(auto vector) { return as<__m512i>(vector); }

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
  return as<F32>(_mm512_fmadd_ps(as<__m512>(a), as<__m512>(b), as<__m512>(c)));
}
KVATTN_INLINE F32 max(F32 a, F32 b) { return as<F32>(_mm512_max_ps(as<__m512>(a), as<__m512>(b))); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) { return as<F32>(_mm512_max_epi32(raw(a), raw(b))); }
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return _mm512_cmpeq_epi32_mask(raw(a), raw(b)) ^ 0xFFFFU;
}
KVATTN_INLINE F32 load_f16(const void* from) {
  return as<F32>(_mm512_cvtph_ps(read<__m256i>(from)));
}
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(as<U32>(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}
KVATTN_INLINE LaneShorts load_signed_bytes(const void* from) {
  return as<LaneShorts>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
}
KVATTN_INLINE F32 splat_f16(const void* from) {
  return as<F32>(_mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(from))));
}
KVATTN_INLINE F32 low_f16(U32 words) {
  return as<F32>(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(raw(words))));
}

template <auto Fit>
KVATTN_INLINE F32 exp2_by(F32 x) {
  const auto fraction = as<F32>(_mm512_reduce_ps(as<__m512>(x), _MM_FROUND_FLOOR));
  return as<F32>(_mm512_scalef_ps(as<__m512>(Fit(fraction)), as<__m512>(x)));
}

KVATTN_INLINE I16 round_to_shorts(F32 a, F32 b) {
  const __m512i packed =
      _mm512_packs_epi32(_mm512_cvtps_epi32(as<__m512>(a)), _mm512_cvtps_epi32(as<__m512>(b)));
  return as<I16>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

KVATTN_INLINE U32 join_halves(U32 low, U32 high) {
  constexpr int kSelect = 0xE4;  // the first operand where the third is set, and else the second
  return as<U32>(_mm512_ternarylogic_epi32(raw(low), raw(high), raw(splat(0xFFFF)), kSelect));
}

// ---- Dot products ----

KVATTN_INLINE I32 dot_add(I16 a, I16 b, I32 sum) {
  if constexpr (kVnni) {
    KVATTN_DOT("vpdpwssd", "v", _mm512_dpwssd_epi32, sum, a, b);
  } else {
    sum += as<I32>(_mm512_madd_epi16(raw(a), raw(b)));
    KVATTN_PIN(sum);
  }
  return sum;
}

inline constexpr bool kHasByteDots = kVnni;
inline constexpr int kByteBias = 0;

KVATTN_INLINE I32 dot_add(U32 a, I8 b, I32 sum) {
  if constexpr (!kVnni) __builtin_trap();
  KVATTN_DOT("vpdpbusd", "v", _mm512_dpbusd_epi32, sum, a, b);
  return sum;
}

// ---- Moving bytes ----

template <int Bytes>
KVATTN_INLINE I8 repeat_bytes(const void* from) {
  if constexpr (Bytes == 4) return as<I8>(splat(read<int32_t>(from)));
  if constexpr (Bytes == 8) return as<I8>(_mm512_set1_epi64(read<int64_t>(from)));
  if constexpr (Bytes == 16) return as<I8>(_mm512_broadcast_i32x4(read<__m128i>(from)));
}

KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return as<I8>(_mm512_shuffle_epi8(raw(table), raw(indices)));
}

KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  __m512i quads = _mm512_castsi128_si512(read<__m128i>(rows[0] + offset));
  quads = _mm512_inserti32x4(quads, read<__m128i>(rows[4] + offset), 1);
  quads = _mm512_inserti32x4(quads, read<__m128i>(rows[8] + offset), 2);
  return as<F32>(_mm512_inserti32x4(quads, read<__m128i>(rows[12] + offset), 3));
}

inline constexpr bool kHasPartialLoads = true;

KVATTN_INLINE F32 load_part(const std::byte* from, int bytes) {
  return as<F32>(_mm512_maskz_loadu_epi16(~0U >> (32 - bytes / 2), from));
}

// Vector i has the f16 that lies i * Stride bytes past `offset` in each of 16 rows. It reads
// `count` of them, which must lie within a vector's length.
template <int Stride>
KVATTN_INLINE Quad gather_f16(Count<Stride> /*stride*/, const std::byte* const* rows,
                              int64_t offset, int count) {
  // Each 128 bits of a pair of rows' picks is one block's two values, four times over.
  const I32 unit = (lane_indices() >> 2) * (Stride / 2) & 31;
  const __m512i picks = raw(unit | (unit + 32) << 16);
  const auto pair = [&](int first) KVATTN_LAMBDA {
    const int bytes = (count - 1) * Stride + 2;
    return as<F32>(_mm512_permutex2var_epi16(raw(load_part(rows[first] + offset, bytes)), picks,
                                             raw(load_part(rows[first + 1] + offset, bytes))));
  };
  const auto eight = [&](int first) KVATTN_LAMBDA {
    return exchange<2, 0>(exchange<1, 0>(pair(first), pair(first + 2)),
                          exchange<1, 0>(pair(first + 4), pair(first + 6)));
  };
  const F32 early = eight(0);
  const F32 late = eight(8);
  const auto even = as<std::array<std::array<uint16_t, 16>, 2>>(exchange<4, 0>(early, late));
  const auto odd = as<std::array<std::array<uint16_t, 16>, 2>>(exchange<4, 1>(early, late));
  return {load_f16(even.data()), load_f16(odd.data()), load_f16(&even[1]), load_f16(&odd[1])};
}

template <int Part, bool Signed>
KVATTN_INLINE I32 spread_bytes(const Places<1>& from) {
  return as<I32>(_mm512_cvtepi8_epi32(read<__m128i>(from[0])));
}
template <int Part, bool Signed>
KVATTN_INLINE I16 spread_bytes(const Places<2>& from) {
  const __m512i indices = raw(lane_indices() * 0x01010101);  // fills a lane with its own byte
  const __m512i first = _mm512_shuffle_epi8(raw(repeat_bytes<16>(from[0])), indices);
  const auto both = as<I16>(_mm512_mask_shuffle_epi8(first, 0xCCCC'CCCC'CCCC'CCCC,
                                                     raw(repeat_bytes<16>(from[1])), indices));
  return Signed ? both >> 8 : both;
}

KVATTN_INLINE I16 add_where(I16 units, int16_t value, I16 source, I16 bit) {
  return as<I16>(_mm512_mask_add_epi16(raw(units), _mm512_test_epi16_mask(raw(source), raw(bit)),
                                       raw(units), _mm512_set1_epi16(value)));
}
KVATTN_INLINE I32 add_where(I32 units, int32_t value, I32 source, I32 bit) {
  return as<I32>(_mm512_mask_add_epi32(raw(units), _mm512_test_epi32_mask(raw(source), raw(bit)),
                                       raw(units), raw(splat(value))));
}

inline constexpr bool kHasWideLookUp = true;

template <int Entries>
KVATTN_INLINE F32 look_up(const float* table, I32 indices) {
  return as<F32>(_mm512_permutexvar_ps(raw(indices), read<__m512>(table)));
}
template <int Entries>
KVATTN_INLINE I16 look_up(const int16_t* table, I16 indices) {
  return as<I16>(_mm512_permutexvar_epi16(raw(indices), read<__m512i>(table)));
}

}  // namespace
}  // namespace kvattn::cpu

#include "backends/cpu/simd/short_dots.h"
