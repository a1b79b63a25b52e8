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
KVATTN_INLINE I32 widen_bytes(const void* from) {
  return as<I32>(_mm512_cvtepi8_epi32(read<__m128i>(from)));
}
KVATTN_INLINE I32 round_to_ints(F32 value) {
  return as<I32>(_mm512_cvtps_epi32(as<__m512>(value)));
}

// As four rows of four lanes.
KVATTN_INLINE F32 transpose_lanes(__m512i lanes) {
  return as<F32>(
      _mm512_permutexvar_epi32(raw((lane_indices() & 3) * 4 + (lane_indices() >> 2)), lanes));
}

KVATTN_INLINE I16 pack_shorts(I32 a, I32 b) {
  return as<I16>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0),
                                          _mm512_packs_epi32(raw(a), raw(b))));
}
template <bool Unsigned>
KVATTN_INLINE I8 pack_bytes(const std::array<I32, 4>& ints) {
  const __m512i a = _mm512_packs_epi32(raw(ints[0]), raw(ints[1]));
  const __m512i b = _mm512_packs_epi32(raw(ints[2]), raw(ints[3]));
  return as<I8>(transpose_lanes(Unsigned ? _mm512_packus_epi16(a, b) : _mm512_packs_epi16(a, b)));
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

KVATTN_INLINE I32 dot_add(U8 a, I8 b, I32 sum) {
  if constexpr (!kVnni) __builtin_trap();
  KVATTN_DOT("vpdpbusd", "v", _mm512_dpbusd_epi32, sum, a, b);
  return sum;
}

KVATTN_INLINE I16 dot_pairs(U8 a, I8 b) { return as<I16>(_mm512_maddubs_epi16(raw(a), raw(b))); }
KVATTN_INLINE I32 add_pairs(I16 a) { return as<I32>(_mm512_madd_epi16(raw(a), raw(I16{} + 1))); }

// ---- Moving bytes ----

KVATTN_INLINE I8 repeat_16_bytes(const void* from) {
  return as<I8>(_mm512_broadcast_i32x4(read<__m128i>(from)));
}

KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return as<I8>(_mm512_shuffle_epi8(raw(table), raw(indices)));
}

template <int Apart = 4>
KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  __m512i quads = _mm512_castsi128_si512(read<__m128i>(rows[0] + offset));
  quads = _mm512_inserti32x4(quads, read<__m128i>(rows[Apart] + offset), 1);
  quads = _mm512_inserti32x4(quads, read<__m128i>(rows[2 * Apart] + offset), 2);
  return as<F32>(_mm512_inserti32x4(quads, read<__m128i>(rows[3 * Apart] + offset), 3));
}

KVATTN_INLINE std::array<I8, 1> interleave_rows(const std::array<const std::byte*, 4>& rows,
                                                int64_t offset) {
  const I32 picks = (lane_indices() & 3) * 0x01010101 + 0x0C080400;
  return {shuffle_bytes(as<I8>(transpose_lanes(raw(load_quads<1>(rows.data(), offset)))),
                        as<I8>(picks))};
}
constexpr int interleaved_byte(int lane) { return lane; }

KVATTN_INLINE I8 add_where(I8 bytes, int8_t value, I8 source, I8 bit) {
  return as<I8>(_mm512_mask_add_epi8(raw(bytes), _mm512_test_epi8_mask(raw(source), raw(bit)),
                                     raw(bytes), _mm512_set1_epi8(value)));
}

KVATTN_INLINE I8 with_sign(I8 bytes, I8 signs) {
  return as<I8>(
      _mm512_mask_sub_epi8(raw(bytes), _mm512_movepi8_mask(raw(signs)), raw(I8{}), raw(bytes)));
}

template <int Entries>
KVATTN_INLINE F32 look_up(const float* table, I32 indices) {
  return as<F32>(_mm512_permutexvar_ps(raw(indices), read<__m512>(table)));
}

}  // namespace
}  // namespace kvattn::cpu

#include "backends/cpu/simd/x86_dots.h"
