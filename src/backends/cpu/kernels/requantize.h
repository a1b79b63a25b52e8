// Unpacks any format by way of f32: to a Tile of int16, with one scale for each row.
#pragma once

#include "backends/cpu/kernels/unpack_f32.h"

namespace kvattn::cpu {
namespace {

// Rows of K and Q get this Euclidean length, so by Cauchy-Schwarz their dot product fits int32.
inline constexpr float kRowLength = 32700;
// Rows of V get this greatest magnitude, which leaves as many bits for the weights.
inline constexpr int kShortLimit = 4095;

inline void unpack_keys_int16(const UnpackJob& job) {
  const ptrdiff_t padded = padded_size(job.rows.size);
  const float* rows = job.scratch;
  for (int first = 0; first < job.rows.count; first += kLanes) {
    decode_rows(job, first);
    Square squares;
    squares.fill(splat(1e-30F));  // covers the squares that underflow
    for (int i = 0; i < padded; i += kLanes) {
      KVATTN_UNROLL
      for (int key = 0; key < kLanes; ++key) {
        const F32 values = load(rows + key * padded + i);
        squares[key] = mul_add(values, values, squares[key]);
      }
    }
    const F32 lengths = square_root(across_each<add>(squares.data()));
    store(job.tile.scales + first, lengths * (1 / kRowLength));
    store(job.tile.magnitudes + first, abs(lengths) * (1 / kRowLength));
    std::array<float, kLanes> factors;
    store(factors.data(), kRowLength / lengths);
    transpose_keys(job.tile, first, [&](int key, int word) KVATTN_LAMBDA {
      const auto rounded = [&](int i) KVATTN_LAMBDA {
        return round_to_ints(mul_add(load(rows + key * padded + i), splat(factors[key]),
                                     load(&kDither<kRowPadding>[i % kRowPadding])));
      };
      return as<F32>(pack_shorts(rounded(2 * word), rounded(2 * word + kLanes)));
    });
  }
}

inline void unpack_values_int16(const UnpackJob& job) {
  const ptrdiff_t padded = padded_size(job.rows.size);
  const Tile tile = job.tile;
  const float* rows = job.scratch;
  for (int first = 0; first < job.rows.count; first += kLanes) {
    decode_rows(job, first);
    Square magnitudes{};
    for (int i = 0; i < padded; i += kLanes) {
      KVATTN_UNROLL
      for (int key = 0; key < kLanes; ++key)
        magnitudes[key] = max_magnitude(magnitudes[key], abs(load(rows + key * padded + i)));
    }
    const F32 greatest = across_each<max_magnitude>(magnitudes.data());
    store(tile.scales + first, greatest * (1.0F / kShortLimit));
    store(tile.magnitudes + first, greatest * (1.0F / kShortLimit));
    std::array<float, kLanes> factors;
    store(factors.data(), float{kShortLimit} / (greatest + kTiny));
    for (int key = 0; key < kLanes; key += 2) {
      const VectorPair factor{splat(factors[key]), splat(factors[key + 1])};
      const VectorPair dither{splat(kDither<kTileKeys>[first + key]),
                              splat(kDither<kTileKeys>[first + key + 1])};
      const float* from = rows + key * padded;
      float* to = tile.words + (first + key) / 2 * kStrip;
      for (const float* end = from + padded; from != end; from += kStrip, to += tile.strip_words * kStrip) {
        KVATTN_UNROLL
        for (int i = 0; i < kStrip; i += kLanes) {
          const I32 even = round_to_ints(mul_add(load(from + i), factor[0], dither[0]));
          const I32 odd = round_to_ints(mul_add(load(from + padded + i), factor[1], dither[1]));
          store(to + i, as<F32>(join_halves(as<U32>(even), as<U32>(odd) << 16)));
        }
      }
    }
  }
}

}  // namespace
}  // namespace kvattn::cpu
