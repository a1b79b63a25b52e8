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

// kLanes signed bytes.
KVATTN_INLINE I32 widen_bytes(const void* from) {
  return as<I32>(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, read<int64_t>(from))));
}

// To nearest. Anything for what does not fit.
KVATTN_INLINE I32 round_to_ints(F32 value) {
  return as<I32>(_mm256_cvtps_epi32(as<__m256>(value)));
}

// These saturate, and keep the order.
KVATTN_INLINE I16 pack_shorts(I32 a, I32 b) {
  return as<I16>(_mm256_permute4x64_epi64(_mm256_packs_epi32(raw(a), raw(b)), 0xD8));
}
template <bool Unsigned>
KVATTN_INLINE I8 pack_bytes(const std::array<I32, 4>& ints) {
  const __m256i a = _mm256_packs_epi32(raw(ints[0]), raw(ints[1]));
  const __m256i b = _mm256_packs_epi32(raw(ints[2]), raw(ints[3]));
  return as<I8>(
      _mm256_permutevar8x32_epi32(Unsigned ? _mm256_packus_epi16(a, b) : _mm256_packs_epi16(a, b),
                                  raw(I32{0, 4, 1, 5, 2, 6, 3, 7})));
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

// The same over four bytes, of which a's are unsigned. Only with VNNI.
KVATTN_INLINE I32 dot_add(U8 a, I8 b, I32 sum) {
  if constexpr (!kVnni) __builtin_trap();
  KVATTN_DOT("%{vex%} vpdpbusd", "x", _mm256_dpbusd_epi32, sum, a, b);
  return sum;
}

// a[2i] * b[2i] + a[2i + 1] * b[2i + 1], saturated.
KVATTN_INLINE I16 dot_pairs(U8 a, I8 b) { return as<I16>(_mm256_maddubs_epi16(raw(a), raw(b))); }
KVATTN_INLINE I32 add_pairs(I16 a) { return as<I32>(_mm256_madd_epi16(raw(a), raw(I16{} + 1))); }

// ---- Moving bytes ----

KVATTN_INLINE I8 repeat_16_bytes(const void* from) {
  return as<I8>(_mm256_broadcastsi128_si256(read<__m128i>(from)));
}

// Byte i is table[indices[i]], from the 16 bytes of the table that i lies in.
KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return as<I8>(_mm256_shuffle_epi8(raw(table), raw(indices)));
}

// Sixteen bytes from each of rows[0], rows[4], and so on.
KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  return as<F32>(_mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(rows[0] + offset)),
                                         read<__m128i>(rows[4] + offset), 1));
}

// Each 16 bytes, as four rows of four.
KVATTN_INLINE I8 transpose_bytes(F32 words) {
  const I32 picks = (lane_indices() & 3) * 0x01010101 + 0x0C080400;
  return shuffle_bytes(as<I8>(words), as<I8>(picks));
}

// Of 16 bytes in each of four rows, lane i of the results has byte interleaved_byte(i) of all four.
KVATTN_INLINE std::array<I8, 2> interleave_rows(const std::array<const std::byte*, 4>& rows,
                                                int64_t offset) {
  const auto halves = [&](int first) KVATTN_LAMBDA {
    return as<F32>(_mm256_shuffle_pd(as<__m256d>(repeat_16_bytes(rows[first] + offset)),
                                     as<__m256d>(repeat_16_bytes(rows[first + 1] + offset)),
                                     0b1100));
  };
  return {transpose_bytes(exchange<1, 0>(halves(0), halves(2))),
          transpose_bytes(exchange<1, 1>(halves(0), halves(2)))};
}
constexpr int interleaved_byte(int lane) { return lane % 4 + lane / 8 * 4 + lane / 4 % 2 * 8; }

// Adds `value` to the bytes in which `source` has the one bit that `bit` has.
KVATTN_INLINE I8 add_where(I8 bytes, int8_t value, I8 source, I8 bit) {
  const I8 values = I8{} + value;
  return bytes | as<I8>(_mm256_sign_epi8(raw(bit < 0 ? -values : values), raw(source & bit)));
}

// Negated where `signs` is negative, and may be 0 where `signs` is 0.
KVATTN_INLINE I8 with_sign(I8 bytes, I8 signs) {
  return as<I8>(_mm256_sign_epi8(raw(bytes), raw(signs)));
}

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

#include "backends/cpu/simd/x86_dots.h"
