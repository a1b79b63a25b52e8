// Unpacks K in any format to a Tile of f32.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

inline void decode_rows(const UnpackJob& job, int first, int count, float* out) {
  constexpr int kRowsAhead = 8;  // rows lie too far apart for the processor to guess the next
  const CacheRows& rows = job.rows;
  const int padded = padded_size(rows.size);
  job.prefetcher.advance(4 * count * padded / kLanes);
  for (int key = first; key < first + count; ++key, out += padded) {
    for (int ahead = key == 0 ? 0 : key + kRowsAhead;
         ahead <= key + kRowsAhead && ahead < rows.count; ++ahead)
      prefetch_row(rows.tokens[ahead] + rows.head_offset, rows.bytes);
    job.format.to_floats(rows.tokens[key] + rows.head_offset, rows.size, out);
  }
}

// Moves kLanes rows of words into the tile.
inline void transpose_keys(const Tile& tile, int first, const float* rows) {
  const ptrdiff_t words = tile.strip_words;
  float* to = tile.words + first / kStrip * kStrip * words + first % kStrip;
  for (const float* end = rows + words; rows != end; rows += kLanes, to += kLanes * kStrip) {
    Square square;
    const float* from = rows;
    unroll<kLanes>([&](int key) KVATTN_LAMBDA {
      square[key] = load(from);
      from = opaque(from + words);
    });
    transpose(square);
    unroll<kLanes>([&](int i) KVATTN_LAMBDA { store(to + i * kStrip, square[i]); });
  }
}

inline void unpack_keys_f32(const UnpackJob& job) {
  for (int first = 0; first < job.rows.count; first += kLanes) {
    decode_rows(job, first, kLanes, job.scratch);
    transpose_keys(job.tile, first, job.scratch);
    store(job.tile.scales + first, splat(1.0F));
  }
}

}  // namespace
}  // namespace kvattn::cpu
