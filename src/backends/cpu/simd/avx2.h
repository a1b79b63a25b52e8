// AVX2 with FMA and F16C, and with AVX-VNNI if kVnni. portable.h defines the f32 operations, and
// this file the integer ones.
#pragma once

#include "backends/cpu/simd/x86.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kRegisters = 16;

KVATTN_INLINE __m256i raw(auto vector) { return as<__m256i>(vector); }

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
  return as<F32>(_mm256_fmadd_ps(as<__m256>(a), as<__m256>(b), as<__m256>(c)));
}
KVATTN_INLINE F32 max(F32 a, F32 b) { return as<F32>(_mm256_max_ps(as<__m256>(a), as<__m256>(b))); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) { return as<F32>(_mm256_max_epi32(raw(a), raw(b))); }
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return _mm256_movemask_ps(as<__m256>(a == b)) ^ 0xFFU;
}
KVATTN_INLINE F32 load_f16(const void* from) {
  return as<F32>(_mm256_cvtph_ps(read<__m128i>(from)));
}
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(as<U32>(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}
KVATTN_INLINE LaneShorts load_signed_bytes(const void* from) {
  return as<LaneShorts>(_mm_cvtepi8_epi16(_mm_set_epi64x(0, read<int64_t>(from))));
}

// One f16 in every lane.
KVATTN_INLINE F32 splat_f16(const void* from) {
  return as<F32>(_mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(from))));
}

// The f16 in the low half of each lane.
KVATTN_INLINE F32 low_f16(U32 words) {
  const __m256i halves = raw(words & 0xFFFF);
  return as<F32>(_mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1))));
}

// 2^x, as fit(x - floor(x)) * 2^floor(x). For x < 128; 0 for -infinity.
template <auto Fit>
KVATTN_INLINE F32 exp2_by(F32 x) {
  x = max(splat(-127.0F), x);
  const auto whole = as<F32>(_mm256_floor_ps(as<__m256>(x)));
  return Fit(x - whole) * power_of_two(whole);
}

// Rounds to nearest, and gives a's lanes, then b's.
KVATTN_INLINE I16 round_to_shorts(F32 a, F32 b) {
  const __m256i packed =
      _mm256_packs_epi32(_mm256_cvtps_epi32(as<__m256>(a)), _mm256_cvtps_epi32(as<__m256>(b)));
  return as<I16>(_mm256_permute4x64_epi64(packed, 0xD8));
}

// Lane i is the low half of low[i] and the high half of high[i].
KVATTN_INLINE U32 join_halves(U32 low, U32 high) {
  return as<U32>(_mm256_blend_epi16(raw(low), raw(high), 0xAA));
}

// ---- Dot products ----

// Adds a[2i] * b[2i] + a[2i + 1] * b[2i + 1] to lane i.
KVATTN_INLINE I32 dot_add(I16 a, I16 b, I32 sum) {
  if constexpr (kVnni) {
    KVATTN_DOT("%{vex%} vpdpwssd", "x", _mm256_dpwssd_epi32, sum, a, b);
  } else {
    sum += as<I32>(_mm256_madd_epi16(raw(a), raw(b)));
    KVATTN_PIN(sum);
  }
  return sum;
}

// Whether the next may be called. Without VNNI it would be no faster than two of the last.
inline constexpr bool kHasByteDots = kVnni;
inline constexpr int kByteBias = 0;

// The same over four bytes: a's are unsigned, and b's are signed values plus kByteBias.
KVATTN_INLINE I32 dot_add(U32 a, I8 b, I32 sum) {
  if constexpr (!kVnni) __builtin_trap();
  KVATTN_DOT("%{vex%} vpdpbusd", "x", _mm256_dpbusd_epi32, sum, a, b);
  return sum;
}

// ---- Moving bytes ----

// Repeats `Bytes` of memory.
template <int Bytes>
KVATTN_INLINE I8 repeat_bytes(const void* from) {
  if constexpr (Bytes == 4) return as<I8>(splat(read<int32_t>(from)));
  if constexpr (Bytes == 8) return as<I8>(_mm256_set1_epi64x(read<int64_t>(from)));
  if constexpr (Bytes == 16) return as<I8>(_mm256_broadcastsi128_si256(read<__m128i>(from)));
}

// Byte i is table[indices[i]], from the 16 bytes of the table that i lies in; 0 for an index of -1.
KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return as<I8>(_mm256_shuffle_epi8(raw(table), raw(indices)));
}

// Sixteen bytes from each of rows[0], rows[4], and so on.
KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  return as<F32>(_mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(rows[0] + offset)),
                                         read<__m128i>(rows[4] + offset), 1));
}

// Whether the next may be called. It loads an even number of bytes, up to a vector.
inline constexpr bool kHasPartialLoads = false;
KVATTN_INLINE F32 load_part(const std::byte* /*from*/, int /*bytes*/) { __builtin_trap(); }

// Of 16 bytes at each place, lane i takes byte Part * kLanes + i, with a unit for each place. A
// unit's upper bits are the byte's sign if Signed, and else anything.
template <int Part, bool Signed>
KVATTN_INLINE I32 spread_bytes(const Places<1>& from) {
  return as<I32>(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, read<int64_t>(from[0] + Part * kLanes))));
}
template <int Part, bool Signed>
KVATTN_INLINE I16 spread_bytes(const Places<2>& from) {
  const auto a = read<__m128i>(from[0]);
  const auto b = read<__m128i>(from[1]);
  return as<I16>(
      _mm256_cvtepi8_epi16(Part == 0 ? _mm_unpacklo_epi8(a, b) : _mm_unpackhi_epi8(a, b)));
}

// Adds `value` to the units in which `source` has the one bit that `bit` has.
template <class Vector>
KVATTN_INLINE Vector add_where(Vector units, UnitOf<Vector> value, Vector source, Vector bit) {
  return units + (((source & bit) == bit) & value);
}

// Whether tables as large as a vector are looked up in one instruction, shorts included.
inline constexpr bool kHasWideLookUp = false;

// table[indices[i] % Entries], for a table that repeats up to 16 entries.
template <int Entries>
KVATTN_INLINE F32 look_up(const float* table, I32 indices) {
  const auto low = _mm256_permutevar8x32_ps(read<__m256>(table), raw(indices));
  if constexpr (Entries <= 8) return as<F32>(low);
  const auto high = _mm256_permutevar8x32_ps(read<__m256>(table + 8), raw(indices));
  return as<F32>(_mm256_blendv_ps(low, high, as<__m256>(as<U32>(indices) << 28)));
}

}  // namespace
}  // namespace kvattn::cpu

#include "backends/cpu/simd/short_dots.h"
