// The order in which the CPU keeps a page in a uniform format, so that byte dot products can read
// it in place. It is the same for every instruction set.
//
// A page is [block of 32 keys][head], and a block takes the bytes of its 32 rows:
//
//   32 scales in f16, then [chunk of 16 dimensions][plane][16 lanes][4 bytes]
//
// A chunk has a plane for each bit of a code. Together, the bytes at one place in all its planes
// hold eight codes, the fields. So a mask and a shift give a vector of words, as in a Tile:
//
//   K   lane l of field f has key 16 * (f % 2) + l, and dimensions 4 * (f / 2) and the next three
//   V   lane l of field f has dimension l, and keys 4 * f and the next three
//
// Scales are never negative. In K, a scale's sign marks a row whose levels are unusually large.
#pragma once

#include "core/view.h"

namespace kvattn::cpu {

inline constexpr int kBlockKeys = 32, kChunkSize = 16, kPlaneBytes = 64, kFields = 8;
inline constexpr int kScaleBytes = 2 * kBlockKeys;

// Where some bits of a field lie.
struct FieldPart {
  int plane, shift, bits;
};

// The low bits, and then any others.
constexpr std::array<FieldPart, 2> parts_of(int bits, int field) {
  if (bits == 2) return {{{field / 4, field % 4 * 2, 2}, {}}};
  if (bits == 3 && field < 6) return {{{field / 2, field % 2 * 3, 3}, {}}};
  if (bits == 3) return {{{field - 6, 6, 2}, {2, field, 1}}};
  return {{{field / 2, field % 2 * 4, 4}, {4, field, bits - 4}}};
}

// The root mean square of a row's levels, over the top level, for normal data.
constexpr float usual_level(int bits) { return bits == 2 ? 0.62F : bits == 3 ? 0.44F : 0.38F; }
inline constexpr float kUnusualLevels = 1.4F;  // times that

// `rows` is a page of K or V, token by token. The other order takes the same bytes.
void interleave(const View& rows, bool is_keys, std::byte* interleaved);
void deinterleave(const std::byte* interleaved, bool is_keys, const View& rows);

// The values of one of a block's rows.
void decode_interleaved(const Format& format, const std::byte* block, bool is_keys, int64_t key,
                        std::span<float> values);

}  // namespace kvattn::cpu
