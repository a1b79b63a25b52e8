// AVX2 with FMA and F16C. portable.h defines the f32 operations, and this file the integer ones.
#pragma once

#include "backends/cpu/simd/x86_bytes.h"

namespace kvattn::cpu {
namespace {

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
KVATTN_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) {
  return as<F32>(_mm256_max_epi32(as<__m256i>(a), as<__m256i>(b)));
}
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return _mm256_movemask_ps(as<F32>(a == b)) ^ 0xFFU;
}
KVATTN_INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16));
}

// One f16 in every lane.
KVATTN_INLINE F32 splat_f16(const void* from) {
  return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(from)));
}

// Lane i is a[2i] * b[2i] + a[2i + 1] * b[2i + 1].
KVATTN_INLINE I32 dot(I16 a, I16 b) {
  return as<I32>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
}

KVATTN_INLINE I32 dot_add(I16 a, I16 b, I32 sum) {
  // Left to itself, the compiler regroups these additions and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(dot(a, b)));
  return sum;
}

// Rounds to nearest, and gives a's lanes, then b's.
KVATTN_INLINE I16 round_to_shorts(F32 a, F32 b) {
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  return as<I16>(_mm256_permute4x64_epi64(packed, 0xD8));
}

// Lane i is the low half of low[i], then the low half of high[i].
KVATTN_INLINE I16 join_halves(U32 low, U32 high) {
  return as<I16>(_mm256_blend_epi16(as<__m256i>(low), as<__m256i>(high << 16), 0xAA));
}

// Pairs a[j] with b[j]. Of every eight j, the first vector takes four and the second the rest.
KVATTN_INLINE std::array<I16, 2> interleave(I16 a, I16 b) {
  return {as<I16>(_mm256_unpacklo_epi16(as<__m256i>(a), as<__m256i>(b))),
          as<I16>(_mm256_unpackhi_epi16(as<__m256i>(a), as<__m256i>(b)))};
}

// Sign-extends the bytes from Part * kLanes on.
template <int Part>
KVATTN_INLINE I32 to_ints(Bytes bytes) {
  const __m128i half = _mm256_extracti128_si256(as<__m256i>(bytes), Part / 2);
  return as<I32>(_mm256_cvtepi8_epi32(Part % 2 == 0 ? half : _mm_unpackhi_epi64(half, half)));
}

// table[indices[i]], for a table of 16 of which the first Used are indexed.
template <int Used>
KVATTN_INLINE F32 look_up_floats(const float* table, I32 indices) {
  const F32 low = _mm256_permutevar8x32_ps(load(table), as<__m256i>(indices));
  if constexpr (Used <= 8) return low;
  const F32 high = _mm256_permutevar8x32_ps(load(table + 8), as<__m256i>(indices));
  return _mm256_blendv_ps(low, high, as<F32>(as<U32>(indices) << 28));
}

// A group as int16. The two ways to get one each have an order: short p comes from the byte that
// their `source` function gives.
using Shorts = std::array<I16, 2>;

constexpr int widen_source(int p) { return p % 16 * 2 + p / 16; }
KVATTN_INLINE Shorts widen(Bytes bytes) {
  return {as<I16>(_mm256_maddubs_epi16(_mm256_set1_epi16(1), as<__m256i>(bytes))),
          as<I16>(bytes) >> 8};
}

// Sixteen int16 in the form that look_up_shorts needs: low bytes, then high bytes.
using ShortTable = std::array<int8_t, 32>;
constexpr ShortTable make_short_table(const std::array<int16_t, 16>& entries) {
  ShortTable table{};
  for (int i = 0; i < 16; ++i) {
    table[i] = static_cast<int8_t>(entries[i]);
    table[16 + i] = static_cast<int8_t>(entries[i] >> 8);
  }
  return table;
}

constexpr int look_up_source(int p) { return p % 16 / 8 * 16 + p / 16 * 8 + p % 8; }
KVATTN_INLINE Shorts look_up_shorts(const ShortTable& table, Bytes indices) {
  const auto low = as<__m256i>(shuffle_bytes(repeat_bytes<16>(table.data()), indices));
  const auto high = as<__m256i>(shuffle_bytes(repeat_bytes<16>(table.data() + 16), indices));
  return {as<I16>(_mm256_unpacklo_epi8(low, high)), as<I16>(_mm256_unpackhi_epi8(low, high))};
}

}  // namespace
}  // namespace kvattn::cpu
