// P.V in bytes, which multiply twice as fast as int16; see panel_weights.h for the scaling.
//
// Dither would double the error of V, so only the weights have it. V's errors then do not average
// away where values repeat, and one more word follows a tile's keys to take out that bias: the mean
// weight, times what each dimension lost in rounding.
#pragma once

#include "backends/cpu/kernels/panel_weights.h"

namespace kvattn::cpu {
namespace {

inline constexpr float kByteValueLimit = 127;
inline constexpr float kByteWeightLimit =
    254;  // leaves room for dither and the exponential's error
// A V row whose mean magnitude is fewer steps than this has an outlier, and needs more bits.
inline constexpr float kLeastMeanSteps = 12;

struct ByteWords {
  using Sum = I32;
  static constexpr int kValues = 4, kBias = kByteBias;
  KVATTN_INLINE static I32 step(const float* rows, const float* word, I32 sum) {
    return dot_add(read<U32>(rows), as<I8>(splat(read<int32_t>(word))), sum);
  }
  KVATTN_INLINE static F32 value(I32 sum) { return to_float(sum); }
};

// Takes four sums with kRounder, and joins their low bytes lane by lane.
KVATTN_INLINE U32 join_bytes(const Quad& rounded) {
  const auto pair = [](F32 low, F32 high) KVATTN_LAMBDA {
    return (as<U32>(low) & 0xFF) | (as<U32>(high) << 8 & ~0xFFU);
  };
  return join_halves(pair(rounded[0], rounded[1]), pair(rounded[2], rounded[3]) << 16);
}

// The same for sums with kKeyRounders.
KVATTN_INLINE U32 join_second_bytes(const Quad& rounded) {
  const U32 even = join_halves(as<U32>(rounded[0]), as<U32>(rounded[2]) << 16);
  const U32 odd = join_halves(as<U32>(rounded[1]), as<U32>(rounded[3]) << 16);
  constexpr uint32_t kLowBytes = 0x00FF00FF;
  return (even >> 8 & kLowBytes) | (odd & ~kLowBytes);
}

inline void pack_values_int8(float* rows, int size, int key, ValueTile& tile) {
  const auto padded = static_cast<int>(round_up(size, kGroup));
  const F32 peaks = measure_values(rows, padded, key, tile);
  std::array<float, kLanes> scales;
  store(scales.data(), kByteValueLimit / (peaks + kTiny));
  if (key == 0) std::memset(tile.column_sums, 0, sizeof(float) * padded);
  Square magnitudes;
  for (int first = 0; first < kLanes; first += 4) {
    Quad sums{};
    for (int i = 0; i < padded; i += kLanes) {
      Quad steps;
      Quad rounded;
      KVATTN_UNROLL
      for (int row = 0; row < 4; ++row) {
        steps[row] = load(rows + (first + row) * padded + i) * scales[first + row];
        rounded[row] = steps[row] + (kRounder + kByteBias);
        sums[row] += abs(steps[row]);
      }
      store(tile.column_sums + i,
            load(tile.column_sums + i) + ((steps[0] + steps[1]) + (steps[2] + steps[3])));
      store(tile.words + i * value_tile_words(4) + (key + first) / 4 * kLanes,
            as<F32>(join_bytes(rounded)));
    }
    KVATTN_UNROLL
    for (int row = 0; row < 4; ++row) magnitudes[first + row] = sums[row];
  }
  const F32 steps = across_each<add>(magnitudes.data());
  const I32 coarse = steps < kLeastMeanSteps * static_cast<float>(size) && peaks != 0;
  tile.coarse |= differing_lanes(coarse, I32{}) != 0;
}

inline void close_values_int8(int count, int size, ValueTile& tile) {
  for (int i = 0; i < size; i += kLanes) {
    float* words = tile.words + i * value_tile_words(4);
    I32 rounded_sum = splat(-kByteBias * count);
    for (int word = 0; word < count / 4; ++word)
      rounded_sum = dot_add(U32{} + 0x01010101, read<I8>(words + word * kLanes), rounded_sum);
    const F32 lost = load(tile.column_sums + i) - to_float(rounded_sum);
    store(words + count / 4 * kLanes, as<F32>(as<U32>(lost + (kRounder + kByteBias)) & 0xFF));
  }
}

// For a whole tile that each row sees all or none of.
inline void accumulate_panel_int8(const PanelValues& job) {
  const I8 ones = I8{} + 1;
  TileWeights<kExp2ForBytes> weights(job, kByteWeightLimit);
  std::array<I32, 2> masses{};
  const float* scores = job.scores;
  float* words = job.scores;
  const float* peaks = job.values->peaks.data();
  for (int first = 0, count = job.count; first < count; first += 4) {
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      Quad rounded;
      KVATTN_UNROLL
      for (int i = 0; i < 4; ++i) {
        rounded[i] = mul_add(weights.take(scores + i * kPanelRows, half), splat(peaks[first + i]),
                             splat(kKeyRounders<0>[first + i]));
      }
      const U32 word = join_second_bytes(rounded);
      masses[half] = dot_add(word, ones, masses[half]);
      store(words + half * kLanes, as<F32>(word));
    }
    scores += 4 * kPanelRows;
    words += kPanelRows;
  }

  Blend blend = weights.finish(kByteValueLimit);
  KVATTN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const I32 mean = truncate(to_float(masses[half]) / static_cast<float>(job.count) + 0.5F);
    store(words + half * kLanes, as<F32>(mean));
    blend.zero[half] = (masses[half] + mean) * kByteBias;
  }
  add_values<ByteWords>(job, job.count / 4 + 1, blend);
}

}  // namespace
}  // namespace kvattn::cpu
