// Unpacks K in any format to a Tile of f32.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

// Decodes kLanes rows to the job's scratch.
inline void decode_rows(const UnpackJob& job, int first) {
  const int padded = padded_size(job.rows.size);
  for (int row = 0; row < kLanes; ++row) {
    job.prefetcher.advance(4 * padded / kLanes);
    job.format.to_floats(job.rows.tokens[first + row] + job.rows.head_offset, job.rows.size,
                         job.scratch + row * padded);
  }
}

// Transposes kLanes keys into the tile. words_of(key, word) gives a vector of one key's words.
template <class WordsOf>
KVATTN_INLINE void transpose_keys(const Tile& tile, int first, WordsOf words_of) {
  float* to = tile.words + first / kStrip * kStrip * tile.strip_words + first % kStrip;
  for (int word = 0, words = tile.strip_words; word < words; word += kLanes) {
    Square square;
    KVATTN_UNROLL
    for (int key = 0; key < kLanes; ++key) square[key] = words_of(key, word);
    transpose(square);
    KVATTN_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + (word + i) * kStrip, square[i]);
  }
}

inline void unpack_keys_f32(const UnpackJob& job) {
  const ptrdiff_t padded = padded_size(job.rows.size);
  for (int first = 0; first < job.rows.count; first += kLanes) {
    decode_rows(job, first);
    transpose_keys(job.tile, first, [&, rows = job.scratch](int key, int word) KVATTN_LAMBDA {
      return load(rows + key * padded + word);
    });
    store(job.tile.scales + first, splat(1.0F));
  }
}

}  // namespace
}  // namespace kvattn::cpu
