// AVX-512 (F, BW, DQ, VL), with or without VNNI. portable.h and avx2.h define the operations.
#pragma once

#include "backends/cpu/simd/x86_bytes.h"

namespace kvattn::cpu {
namespace {

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
KVATTN_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) {
  return as<F32>(_mm512_max_epi32(as<__m512i>(a), as<__m512i>(b)));
}
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return _mm512_cmpeq_epi32_mask(as<__m512i>(a), as<__m512i>(b)) ^ 0xFFFFU;
}
KVATTN_INLINE F32 load_f16(const void* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(as<U32>(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}
KVATTN_INLINE F32 splat_f16(const void* from) {
  return _mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(from)));
}

KVATTN_INLINE I32 dot(I16 a, I16 b) {
  return as<I32>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
}
KVATTN_INLINE I32 dot_add(I16 a, I16 b, I32 sum) {
  // In assembly, because the compiler copies or regroups these sums and runs out of registers.
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(dot(a, b)));
#endif
  return sum;
}

KVATTN_INLINE I16 round_to_shorts(F32 a, F32 b) {
  const __m512i packed = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
  return as<I16>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

KVATTN_INLINE I16 join_halves(U32 low, U32 high) { return as<I16>((low & 0xFFFF) | high << 16); }

KVATTN_INLINE std::array<I16, 2> interleave(I16 a, I16 b) {
  return {as<I16>(_mm512_unpacklo_epi16(as<__m512i>(a), as<__m512i>(b))),
          as<I16>(_mm512_unpackhi_epi16(as<__m512i>(a), as<__m512i>(b)))};
}

template <int Part>
KVATTN_INLINE I32 to_ints(Bytes bytes) {
  return as<I32>(_mm512_cvtepi8_epi32(_mm256_extracti128_si256(as<__m256i>(bytes), Part)));
}

template <int Used>
KVATTN_INLINE F32 look_up_floats(const float* table, I32 indices) {
  return _mm512_permutexvar_ps(as<__m512i>(indices), load(table));
}

using Shorts = std::array<I16, 1>;

constexpr int widen_source(int p) { return p; }
KVATTN_INLINE Shorts widen(Bytes bytes) {
  return {as<I16>(_mm512_cvtepi8_epi16(as<__m256i>(bytes)))};
}

using ShortTable = std::array<int16_t, 32>;
constexpr ShortTable make_short_table(const std::array<int16_t, 16>& entries) {
  ShortTable table{};
  for (int i = 0; i < 16; ++i) table[i] = entries[i];
  return table;
}

constexpr int look_up_source(int p) { return p; }
KVATTN_INLINE Shorts look_up_shorts(const ShortTable& table, Bytes indices) {
  return {as<I16>(
      _mm512_permutexvar_epi16(as<__m512i>(widen(indices)[0]), read<__m512i>(table.data())))};
}

}  // namespace
}  // namespace kvattn::cpu
