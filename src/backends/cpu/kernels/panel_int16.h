// Prefill in int16, which multiplies twice as fast as f32.
//
//   Q, K     each row scaled to length kRowLength
//   V        each row scaled so that its greatest magnitude is kValueLimit
//   weights  times their V row's peak, so that a loud row cannot wipe out the quiet ones; then
//            scaled as far as int16 allows one weight, and int32 a whole tile's sum
#pragma once

#include "backends/cpu/kernels/panel.h"

namespace kvattn::cpu {
namespace {

inline constexpr float kValueLimit = 4095;
inline constexpr float kWeightLimit = 32767;
// Rounding adds up to a half to each weight.
inline constexpr float kTileWeightLimit = 524000;
static_assert((kTileWeightLimit + kTileKeys) * kValueLimit < 0x1p31F);
// The least divisor, so that rows of zeros need no branch. Its inverse times 32767 is finite.
inline constexpr float kTiny = 1e-33F;

struct ShortWords {
  using Sum = I32;
  static constexpr int kValues = 2;
  KVATTN_INLINE static I32 step(const float* rows, const float* word, I32 sum) {
    return dot_add(read<I16>(rows), as<I16>(splat(read<int32_t>(word))), sum);
  }
  KVATTN_INLINE static F32 value(I32 sum) { return to_float(sum); }
};

// Offsets spread evenly over (-0.5, 0.5), with neighbours far apart. Added before rounding, they
// keep equal values from all erring the same way.
template <int Count>
inline constexpr auto kDither = [] {
  std::array<float, Count> offsets{};
  constexpr int kStride = static_cast<int>(Count * 0.618) | 1;
  for (int i = 0; i < Count; ++i) offsets[i] = (i * kStride % Count + 0.5F) / Count - 0.5F;
  return offsets;
}();

// Rounds a and b, and pairs them lane by lane.
KVATTN_INLINE F32 round_to_words(F32 a, F32 b) {
  return as<F32>(join_halves(as<U32>(a + kRounder), as<U32>(b + kRounder)));
}

inline float quantize_row(const float* row, int padded, int16_t* out) {
  PanelVectors squares{splat(1e-30F), F32{}};  // covers the squares that underflow
  for (int i = 0; i < padded; i += 2 * kLanes) {
    const PanelVectors values = load_panel(row + i);
    squares = {mul_add(values[0], values[0], squares[0]),
               mul_add(values[1], values[1], squares[1])};
  }
  const float length = __builtin_sqrtf(across<add>(squares[0] + squares[1])[0]);
  const F32 scale = splat(kRowLength / length);
  const auto steps = [&](int i) {
    return mul_add(load(row + i), scale, load(&kDither<kGroup>[i & (kGroup - 1)]));
  };
  for (int i = 0; i < padded; i += 2 * kLanes) {
    write(out + i, round_to_shorts(steps(i), steps(i + kLanes)));
  }
  return length;
}

inline unsigned pack_values_int16(float* rows, int padded, int key, void* tile, float* peaks) {
  const unsigned faulty = measure_values(rows, padded, peaks + key);
  const F32 even = splat(kValueLimit / (peaks[key] + kTiny));
  const F32 odd = splat(kValueLimit / (peaks[key + 1] + kTiny));
  for (int i = 0; i < padded; i += kLanes) {
    store(
        static_cast<float*>(tile) + i * kValueTileWords + key / 2 * kLanes,
        round_to_words(mul_add(load(rows + i), even, splat(kDither<kTileKeys>[key])),
                       mul_add(load(rows + padded + i), odd, splat(kDither<kTileKeys>[key + 1]))));
  }
  return faulty;
}

inline void accumulate_panel_int16(const PanelValues& job) {
  PanelFloats keep;
  PanelFloats unit;
  const float* value_peaks = job.value_peaks + job.first;
  for (int half = 0; half < kPanelRows; half += kLanes) {
    const Rescale rescale = raise_peaks(job, half);
    float* scores = job.scores + half;
    F32 total{};
    F32 loudest{};
    F32 mass{};
#pragma GCC unroll 2
    for (int key = 0; key < job.count; ++key) {
      const F32 weight = exp<kRoughExp>(load(scores + key * kPanelRows) - rescale.base);
      const F32 loudness = weight * value_peaks[key];
      store(scores + key * kPanelRows, loudness);
      total += weight;
      loudest = max(loudest, loudness);
      mass += loudness;
    }
    const F32 full = max(loudest, mass * (kWeightLimit / kTileWeightLimit)) + kTiny;
    const F32 scale = kWeightLimit / full;
#pragma GCC unroll 4
    for (int pair = 0; pair < job.count / 2; ++pair) {
      const float* even = scores + 2 * pair * kPanelRows;
      store(scores + pair * kPanelRows,
            round_to_words(load(even) * scale, load(even + kPanelRows) * scale));
    }
    store(job.totals + half, mul_add(load(job.totals + half), rescale.keep, total));
    store(keep.data() + half, rescale.keep);
    store(unit.data() + half, full * (1 / (kWeightLimit * kValueLimit)));
  }
  add_values<ShortWords>(job, keep, unit);
}

}  // namespace
}  // namespace kvattn::cpu
