// The softmax step before an integer P.V.
//
// Each V row is scaled to a fixed peak, so that a loud row cannot wipe out the quiet ones. Its
// weight makes up for that: a key's loudness is its weight times that peak. For each query, the
// weights of a tile are scaled so that the greatest loudness is just under a limit.
//
// Rounding is dithered: it is offset by an amount that follows the position, so that equal values
// do not all err the same way, and many tiny weights are not all lost.
#pragma once

#include "backends/cpu/kernels/panel.h"

namespace kvattn::cpu {
namespace {

// Minimax fits of 2^f on [0, 1], within 2e-3 and 8e-5.
inline constexpr std::array kExp2ForBytes{1.00172476F, 0.65763628F, 0.33718944F};
inline constexpr std::array kExp2ForShorts{0.99992522F, 0.69583354F, 0.22606716F, 0.07802452F};

// From `least` up in steps of 1 / Size, with neighbours far apart.
template <int Size>
constexpr std::array<float, Size> make_dither(float least) {
  constexpr int kStride = static_cast<int>(Size * 0.618) | 1;
  std::array<float, Size> offsets{};
  for (int i = 0; i < Size; ++i) offsets[i] = least + static_cast<float>(i * kStride % Size) / Size;
  return offsets;
}

// Adding one of these to a value leaves its whole part in bits 8 to 23, plus Bias: values must be
// from -Bias up.
template <int Bias>
inline constexpr auto kKeyRounders = make_dither<kTileKeys>(0x1p15F + Bias);

template <const auto& Fit>
class TileWeights {
 public:
  KVATTN_INLINE TileWeights(const PanelValues& job, float loudness_limit) : job_(job) {
    const float log_limit = __builtin_logf(loudness_limit);
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Extremes extremes = extremes_of(job, half * kLanes);
      const F32 peak = extremes.peak;
      // Beside a large score, a V row's log would be rounded away.
      const I32 small = abs(peak) <= 256;
      const F32 shift = small ? 0 : finite_peak(peak);
      const bool shifted = differing_lanes(small, splat(-1)) != 0;
      const F32 loudest = shifted ? subtract(half * kLanes, shift) : extremes.loudest;
      offsets_[half] = mul_add(loudest, splat(-kLog2E), splat(log_limit * kLog2E));

      const Rescale rescale = raise_peaks(job, half * kLanes, peak);
      keep_[half] = rescale.keep;
      // Apart, because the first may be tiny where the total that it multiplies is huge.
      to_tile_peak_[half] = exp(loudest - (small ? peak : 0) - log_limit);
      to_row_peak_[half] = exp(peak - rescale.base);
    }
  }

  // Call once for each key and half. Times the V row's peak, it is at most the limit.
  KVATTN_INLINE F32 take(const float* key_scores, int half) {
    const F32 score = load(key_scores + half * kLanes);
    const F32 weight = exp2_by<polynomial<Fit>>(mul_add(score, splat(kLog2E), offsets_[half]));
    totals_[half] += weight;
    return weight;
  }

  // Adds the weights to the rows' totals.
  KVATTN_INLINE Blend finish(float value_limit) const {
    Blend blend{.keep = keep_};
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* totals = job_.totals + half * kLanes;
      const F32 added = totals_[half] * to_tile_peak_[half] * to_row_peak_[half];
      store(totals, mul_add(load(totals), keep_[half], added));
      blend.unit[half] = to_tile_peak_[half] * to_row_peak_[half] * (1 / value_limit);
    }
    return blend;
  }

 private:
  // Returns the loudest of what is left.
  KVATTN_INLINE F32 subtract(int half, F32 shift) const {
    constexpr float kBelowAnyLog = -70;
    const F32 least =
        shift == 0 ? splat(kHidden) : splat(kBelowAnyLog);  // for rows that see nothing
    VectorPair loudest{least, least};
    float* scores = job_.scores + half;
    const float* logs = &job_.values->logs[job_.first];
    for (int key = 0, count = job_.count; key < count; key += 2) {
      KVATTN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const F32 score = load(scores + (key + i) * kPanelRows) - shift;
        store(scores + (key + i) * kPanelRows, score);
        loudest[i] = max(loudest[i], score + logs[key + i]);
      }
    }
    return max(loudest[0], loudest[1]);
  }

  const PanelValues& job_;
  VectorPair offsets_, keep_, to_tile_peak_, to_row_peak_;
  VectorPair totals_{};
};

}  // namespace
}  // namespace kvattn::cpu
