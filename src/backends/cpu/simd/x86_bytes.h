// One group's codes as bytes. AVX2 and AVX-512 both unpack them in 256 bits.
#pragma once

// GCC 12 warns of the operands that its own AVX-512 intrinsics leave undefined (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "backends/cpu/simd/vectors.h"

namespace kvattn::cpu {
namespace {

using Bytes [[gnu::vector_size(32)]] = int8_t;

// Repeats `Count` bytes of memory.
template <int Count>
KVATTN_INLINE Bytes repeat_bytes(const void* from) {
  if constexpr (Count == 4) return as<Bytes>(_mm256_set1_epi32(read<int32_t>(from)));
  if constexpr (Count == 8) return as<Bytes>(_mm256_set1_epi64x(read<int64_t>(from)));
  if constexpr (Count == 16) return as<Bytes>(_mm256_broadcastsi128_si256(read<__m128i>(from)));
  if constexpr (Count == 32) return read<Bytes>(from);
}

// Byte i of the result is table[indices[i]], from the 16 bytes of the table that i lies in.
KVATTN_INLINE Bytes shuffle_bytes(Bytes table, Bytes indices) {
  return as<Bytes>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
}

}  // namespace
}  // namespace kvattn::cpu
