// Prefill kernels: the one matrix product behind both Q.K and P.V, and their f32 forms.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kPanelRows = 2 * kLanes;
// Two vectors of rows by this many columns of sums fill half the registers.
inline constexpr int kColumns = kRegisters / 4;
static_assert(kKeyStep % kColumns == 0 && kPanelRows <= kMaxPanelRows);

struct FloatWords {
  using Sum = F32;
  static constexpr int kValues = 1, kBias = 0;
  KVATTN_INLINE static F32 step(const float* rows, const float* word, F32 sum) {
    return mul_add(load(rows), splat(*word), sum);
  }
  KVATTN_INLINE static F32 value(F32 sum) { return sum; }
};

template <class Words>
using Products = std::array<std::array<typename Words::Sum, 2>, kColumns>;

// products[c][row] = the sum over w of panel[w][row] * words[column_at(c) + w * WordStride]
// Meanwhile it draws what its caller needs next into the nearest cache.
template <class Words, int WordStride, class ColumnAt>
KVATTN_INLINE Products<Words> multiply(const float* panel, const float* words, ColumnAt column_at,
                                       int depth, Trickle upcoming) {
  Products<Words> sums{};
  const float* end = panel + ptrdiff_t{depth} * kPanelRows;
  do {
    upcoming.next();
    unroll<2 * kColumns>([&](auto n) KVATTN_LAMBDA {
      auto& sum = sums[n / 2][n % 2];
      sum = Words::step(panel + n % 2 * kLanes, words + column_at(n / 2), sum);
    });
    panel += kPanelRows;
    words += WordStride;
  } while (panel != end);
  return sums;
}

template <class Words>
void score_panel(const PanelScores& job) {
  const auto* queries = static_cast<const float*>(job.queries);
  const auto* keys = static_cast<const float*>(job.keys);
  PanelExtremes& extremes = *job.extremes;
  const int64_t key_step = ceil_div(kColumns * job.key_stride * sizeof(float), job.words);
  for (int half = 0; half < kPanelRows; half += kLanes) {
    store(&extremes.peaks[half], splat(kHidden));
    store(&extremes.loudest[half], splat(kHidden));
  }
  const int lines = job.errands->share(2 * job.count / kColumns);
  const auto key_at = [stride = ptrdiff_t{job.key_stride}](int key)
                          KVATTN_LAMBDA { return key * stride; };
  for (int first = 0; first < job.count; first += kColumns) {
    job.errands->run(lines);
    const auto dots = multiply<Words, 1>(
        queries, keys + key_at(first), key_at, job.words,
        {reinterpret_cast<uintptr_t>(keys + key_at(first + kColumns)), key_step});
    KVATTN_UNROLL
    for (int half = 0; half < kPanelRows; half += kLanes) {
      const F32 factors = load(job.row_factors + half);
      F32 peak = load(&extremes.peaks[half]);
      F32 loudest = load(&extremes.loudest[half]);
      KVATTN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        F32 score = Words::value(dots[column][half / kLanes]);
        if constexpr (Words::kValues > 1) score *= job.key_factors[first + column];
        score *= factors;
        store(job.scores + (first + column) * kPanelRows + half, score);
        peak = max(peak, score);
        loudest = max(loudest, score + job.value_logs[first + column]);
      }
      store(&extremes.peaks[half], peak);
      store(&extremes.loudest[half], loudest);
    }
  }
}

inline void finish_panel_logits(const PanelLogits& job) {
  const auto update = [&, scores = job.scores, end = job.count * kPanelRows](auto change) {
    for (int half = 0; half < kPanelRows; half += kLanes) {
      for (int at = half; at < end; at += kPanelRows)
        store(scores + at, change(load(scores + at), half, at));
    }
  };
  if (const float* offsets = job.offsets) {
    update([=](F32 score, int half, int /*at*/) { return score + load(offsets + half); });
  }
  if (const float cap = job.softcap; cap != 0) {
    update([=](F32 score, int /*half*/, int /*at*/) { return soft_cap(score, cap); });
  }
  if (const float* bias = job.bias) {
    // A hidden key's score may be NaN, so it is replaced, not added to.
    update([=, slopes = job.slopes](F32 score, int half, int at) {
      const F32 entry = load(bias + at);
      return entry == kHidden ? entry : mul_add(entry, load(slopes + half), score);
    });
  }
}

// One vector of PanelExtremes.
struct Extremes {
  F32 peak, loudest;
};

KVATTN_INLINE Extremes extremes_of(const PanelValues& job, int half) {
  if (job.extremes != nullptr)
    return {load(&job.extremes->peaks[half]), load(&job.extremes->loudest[half])};
  VectorPair peaks{splat(kHidden), splat(kHidden)};
  VectorPair loudest = peaks;
  for (int key = 0; key < job.count; key += 2) {
    KVATTN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const F32 score = load(job.scores + (key + i) * kPanelRows + half);
      peaks[i] = max(peaks[i], score);
      loudest[i] = max(loudest[i], score + job.values->logs[job.first + key + i]);
    }
  }
  return {max(peaks[0], peaks[1]), max(loudest[0], loudest[1])};
}

// What a step of the online softmax does to one vector of rows.
struct Rescale {
  F32 base;  // to subtract from the logits
  F32 keep;  // what earlier sums shrink by
};

KVATTN_INLINE Rescale raise_peaks(const PanelValues& job, int half, F32 tile_peak) {
  const F32 before = load(job.peaks + half);
  const F32 peak = max(before, tile_peak);
  store(job.peaks + half, peak);
  return {finite_peak(peak), exp(before - finite_peak(peak))};
}

// sums = sums * keep + (products - zero) * unit
struct Blend {
  VectorPair keep, unit;
  std::array<I32, 2> zero;  // for bytes with a bias only
};

// Multiplies `depth` words of weights, which are where the scores were, by V.
template <class Words>
KVATTN_INLINE void add_values(const PanelValues& job, int depth, const Blend& blend) {
  const float* tile = job.values->words + job.first / Words::kValues * kLanes;
  const int64_t sum_step = ceil_div(kColumns * kPanelRows * sizeof(float), depth);
  const int lines = job.errands->share(static_cast<int>(ceil_div(job.size, kColumns)));
  // With four lanes, the columns of one product span two vectors of dimensions.
  const auto dimension_at = [](int i) KVATTN_LAMBDA {
    return i / kLanes * value_tile_words(Words::kValues) * kLanes + i % kLanes;
  };
  for (int first = 0; first < job.size; first += kColumns) {
    job.errands->run(lines);
    const auto products = multiply<Words, kLanes>(
        job.scores, tile + dimension_at(first), dimension_at, depth,
        {reinterpret_cast<uintptr_t>(job.sums + first * kPanelRows), sum_step});
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      KVATTN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        float* sums = job.sums + (first + column) * kPanelRows + half * kLanes;
        auto product = products[column][half];
        if constexpr (Words::kBias != 0) product -= blend.zero[half];
        store(sums,
              mul_add(Words::value(product), blend.unit[half], load(sums) * blend.keep[half]));
      }
    }
  }
}

inline void accumulate_panel_f32(const PanelValues& job) {
  Blend blend{.unit = {splat(1.0F), splat(1.0F)}};
  for (int half = 0; half < kPanelRows; half += kLanes) {
    const Rescale rescale = raise_peaks(job, half, extremes_of(job, half).peak);
    F32 total{};
    for (int at = half; at < job.count * kPanelRows; at += kPanelRows) {
      const F32 weight = exp(load(job.scores + at) - rescale.base);
      store(job.scores + at, weight);
      total += weight;
    }
    store(job.totals + half, mul_add(load(job.totals + half), rescale.keep, total));
    blend.keep[half / kLanes] = rescale.keep;
  }
  add_values<FloatWords>(job, job.count, blend);
}

// Notes the peaks of kLanes rows of V, and zeroes the rows that are not finite.
KVATTN_INLINE F32 measure_values(float* rows, int padded, int key, ValueTile& tile) {
  Square partial;
  for (int row = 0; row < kLanes; ++row)
    partial[row] = greatest_magnitudes(rows + row * padded, padded);
  F32 peaks = across_each<max_magnitude>(partial.data());
  const I32 finite = peaks <= FLT_MAX;
  if (const unsigned faulty = differing_lanes(finite, splat(-1)); faulty != 0) [[unlikely]] {
    tile.faulty[key / 64] |= uint64_t{faulty} << key % 64;
    for (int row = 0; row < kLanes; ++row) {
      if ((faulty >> row & 1) != 0) std::memset(rows + row * padded, 0, sizeof(float) * padded);
    }
    peaks = finite ? peaks : 0;
  }
  store(&tile.peaks[key], peaks);
  // An f32's bits rise with its base-2 log, and fall short of it by at most 0.0861.
  constexpr float kLeastPeak = 1e-30F;  // so that weights over peaks can be summed
  const F32 bits = to_float(as<I32>(max(splat(kLeastPeak), peaks)));
  store(&tile.logs[key], mul_add(bits, splat(0x1p-23F * kLn2), splat((0.087F - 127) * kLn2)));
  return peaks;
}

inline void pack_values_f32(float* rows, int size, int key, ValueTile& tile) {
  const auto padded = static_cast<int>(round_up(size, kGroup));
  measure_values(rows, padded, key, tile);
  for (int i = 0; i < padded; i += kLanes) {
    float* to = tile.words + i * value_tile_words(1) + key * kLanes;
    KVATTN_UNROLL
    for (int row = 0; row < kLanes; ++row) store(to + row * kLanes, load(rows + row * padded + i));
  }
}

inline void rows_to_panel(const void* const* rows, int words, void* panel) {
  for (int half = 0; half < kPanelRows; half += kLanes) {
    for (int first = 0; first < words; first += kLanes) {
      Square square;
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = load(static_cast<const float*>(rows[half + i]) + first);
      transpose(square);
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        store(static_cast<float*>(panel) + (first + i) * kPanelRows + half, square[i]);
    }
  }
}

inline void panel_to_rows(const void* panel, int words, void* rows) {
  for (int half = 0; half < kPanelRows; half += kLanes) {
    for (int first = 0; first < words; first += kLanes) {
      Square square;
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = load(static_cast<const float*>(panel) + (first + i) * kPanelRows + half);
      transpose(square);
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        store(static_cast<float*>(rows) + (half + i) * words + first, square[i]);
    }
  }
}

}  // namespace
}  // namespace kvattn::cpu
