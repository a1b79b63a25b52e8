// Prefill in int16, which multiplies twice as fast as f32. Rows of Q and K are scaled to length
// kRowLength; V and the weights get 12 bits each, as panel_weights.h describes.
#pragma once

#include "backends/cpu/kernels/panel_weights.h"

namespace kvattn::cpu {
namespace {

inline constexpr float kShortLimit = 4095;
static_assert((kShortLimit + 1) * kShortLimit * kTileKeys < 0x1p31F);  // dither adds up to 1

struct ShortWords {
  using Sum = I32;
  static constexpr int kValues = 2, kBias = 0;
  KVATTN_INLINE static I32 step(const float* rows, const float* word, I32 sum) {
    return dot_add(read<I16>(rows), as<I16>(splat(read<int32_t>(word))), sum);
  }
  KVATTN_INLINE static F32 value(I32 sum) { return to_float(sum); }
};

// Rounds a * b for two neighbouring keys, and pairs the results lane by lane.
template <int16_t Bias>
KVATTN_INLINE F32 round_to_words(const VectorPair& a, const float* b, int key) {
  const auto even = as<U32>(mul_add(a[0], splat(b[0]), splat(kKeyRounders<Bias>[key])));
  const auto odd = as<U32>(mul_add(a[1], splat(b[1]), splat(kKeyRounders<Bias>[key + 1])));
  return as<F32>(as<I16>(join_halves(even >> 8, odd << 8)) - Bias);
}

inline void quantize_rows(const float* rows, int padded, float* out, int stride, float* steps) {
  Square squares;
  for (int row = 0; row < kLanes; ++row) {
    VectorPair sums{splat(1e-30F), F32{}};  // covers the squares that underflow
    for (int i = 0; i < padded; i += 2 * kLanes) {
      const VectorPair values = load_pair(rows + row * padded + i);
      sums = {mul_add(values[0], values[0], sums[0]), mul_add(values[1], values[1], sums[1])};
    }
    squares[row] = sums[0] + sums[1];
  }
  const F32 lengths = square_root(across_each<add>(squares.data()));
  store(steps, lengths <= FLT_MAX ? lengths * (1 / kRowLength) : splat(INFINITY));
  std::array<float, kLanes> scales;
  store(scales.data(), kRowLength / lengths);

  static constexpr auto kOffsets = make_dither<kGroup>(0.5F / kGroup - 0.5F);
  for (int row = 0; row < kLanes; ++row, rows += padded, out += stride) {
    for (int group = 0; group < padded; group += kGroup) {
      KVATTN_UNROLL
      for (int i = 0; i < kGroup; i += 2 * kLanes) {
        const VectorPair values = load_pair(rows + group + i);
        const VectorPair offsets = load_pair(&kOffsets[i]);
        store(out + (group + i) / 2,
              as<F32>(round_to_shorts(mul_add(values[0], splat(scales[row]), offsets[0]),
                                      mul_add(values[1], splat(scales[row]), offsets[1]))));
      }
    }
  }
}

inline void pack_values_int16(float* rows, int size, int key, ValueTile& tile) {
  const auto padded = static_cast<int>(round_up(size, kGroup));
  std::array<float, kLanes> scales;
  store(scales.data(), kShortLimit / (measure_values(rows, padded, key, tile) + kTiny));
  for (int row = 0; row < kLanes; row += 2) {
    const float* even = rows + row * padded;
    float* to = tile.words + (key + row) / 2 * kLanes;
    for (int i = 0; i < padded; i += kLanes) {
      store(to + i * value_tile_words(2),
            round_to_words<0x4000>({load(even + i), load(even + padded + i)}, &scales[row],
                                   key + row));
    }
  }
}

inline void accumulate_panel_int16(const PanelValues& job) {
  TileWeights<kExp2ForShorts> weights(job, kShortLimit);
  const float* scores = job.scores;
  float* words = job.scores;
  const float* peaks = job.values->peaks.data();
  for (int key = job.first, end = key + job.count; key < end; key += 2) {
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const VectorPair pair{weights.take(scores, half), weights.take(scores + kPanelRows, half)};
      store(words + half * kLanes, round_to_words<0>(pair, peaks + key, key));
    }
    scores += 2 * kPanelRows;
    words += kPanelRows;
  }
  add_values<ShortWords>(job, job.count / 2, weights.finish(kShortLimit));
}

}  // namespace
}  // namespace kvattn::cpu
