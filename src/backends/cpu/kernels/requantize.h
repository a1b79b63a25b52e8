// Unpacks any format by way of f32: to a Tile of int16, with one scale for each row.
#pragma once

#include "backends/cpu/kernels/unpack_f32.h"

namespace kvattn::cpu {
namespace {

// Rows of K and Q get this Euclidean length, so by Cauchy-Schwarz their dot product fits int32.
inline constexpr float kRowLength = 32700;
// Rows of V get this greatest magnitude, which leaves as many bits for the weights.
inline constexpr int kShortLimit = 4095;

// Lane i folds the values of row i % 4. Only four rows at a time are f32, so that they stay in L1.
template <auto Combine, class Fold>
KVATTN_INLINE F32 fold_four_rows(const float* rows, ptrdiff_t padded, F32 start, Fold fold) {
  Quad results{start, start, start, start};
  for (const float* end = rows + padded; rows != end; rows += kLanes)
    unroll<4>([&](int i) KVATTN_LAMBDA { results[i] = fold(results[i], load(rows + i * padded)); });
  return across_four<Combine>(results);
}

inline void unpack_keys_int16(const UnpackJob& job) {
  const ptrdiff_t padded = padded_size(job.rows.size);
  const Tile tile = job.tile;
  for (int first = 0; first < job.rows.count; first += 4) {
    // The rounded rows grow from the scratch's start, over floats that have been read.
    float* to = job.scratch + first % kLanes * padded / 2;
    float* from = to;
    decode_rows(job, first, 4, from);
    const auto add_square = [](F32 sum, F32 values)
                                KVATTN_LAMBDA { return mul_add(values, values, sum); };
    const F32 least = splat(1e-30F);  // covers the squares that underflow
    const F32 lengths = square_root(fold_four_rows<add>(from, padded, least, add_square));
    store_first<4>(tile.scales + first, lengths * (1 / kRowLength));
    store_first<4>(tile.magnitudes + first, abs(lengths) * (1 / kRowLength));
    const F32 factors = kRowLength / lengths;
    unroll<4>([&](int key) KVATTN_LAMBDA {
      for (const float* end = from + padded; from != end;
           from += kRowPadding, to += kRowPadding / 2) {
        const auto rounded = [&](int i) KVATTN_LAMBDA {
          return round_to_ints(
              mul_add(load(from + i), splat(factors[key]), load(&kDither<kRowPadding>[i])));
        };
        unroll<kRowPadding / kStrip>([&](int i) KVATTN_LAMBDA {
          store(to + i * kLanes,
                as<F32>(pack_shorts(rounded(i * kStrip), rounded(i * kStrip + kLanes))));
        });
      }
    });
    if ((first + 4) % kLanes == 0) transpose_keys(tile, first + 4 - kLanes, job.scratch);
  }
}

inline void unpack_values_int16(const UnpackJob& job) {
  const ptrdiff_t padded = padded_size(job.rows.size);
  const Tile tile = job.tile;
  for (int first = 0; first < job.rows.count; first += 4) {
    decode_rows(job, first, 4, job.scratch);
    const auto greater = [](F32 most, F32 values)
                             KVATTN_LAMBDA { return max_magnitude(most, abs(values)); };
    const F32 greatest = fold_four_rows<max_magnitude>(job.scratch, padded, splat(kTiny), greater);
    store_first<4>(tile.scales + first, greatest * (1.0F / kShortLimit));
    store_first<4>(tile.magnitudes + first, greatest * (1.0F / kShortLimit));
    const F32 factors = float{kShortLimit} / greatest;
    const Quad dither{splat(kDither<kTileKeys>[first]), splat(kDither<kTileKeys>[first + 1]),
                      splat(kDither<kTileKeys>[first + 2]), splat(kDither<kTileKeys>[first + 3])};
    const float* from = job.scratch;
    float* to = tile.words + first / 2 * kStrip;
    for (const float* end = from + padded; from != end;
         from += kStrip, to += tile.strip_words * kStrip) {
      unroll<4>([&](int n) KVATTN_LAMBDA {
        const auto rounded = [&](int key) KVATTN_LAMBDA {
          const F32 values = load(from + key * padded + n % 2 * kLanes);
          return as<U32>(round_to_ints(mul_add(values, splat(factors[key]), dither[key])));
        };
        store(to + n * kLanes,
              as<F32>(join_halves(rounded(n / 2 * 2), rounded(n / 2 * 2 + 1) << 16)));
      });
    }
  }
}

}  // namespace
}  // namespace kvattn::cpu
