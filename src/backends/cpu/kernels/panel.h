// Prefill kernels: the one matrix product behind both Q.K and P.V, and their f32 forms.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kPanelRows = 2 * kLanes;
// Two vectors of rows by this many columns of sums fill half the registers.
inline constexpr int kColumns = kLanes == 16 ? 8 : 4;
static_assert(kKeyStep % kColumns == 0 && kPanelRows <= kMaxPanelRows);

using PanelVectors = std::array<F32, 2>;

KVATTN_INLINE PanelVectors load_panel(const float* from) {
  return {load(from), load(from + kLanes)};
}

struct FloatWords {
  using Sum = F32;
  static constexpr int kValues = 1;
  KVATTN_INLINE static F32 step(const float* rows, const float* word, F32 sum) {
    return mul_add(load(rows), splat(*word), sum);
  }
  KVATTN_INLINE static F32 value(F32 sum) { return sum; }
};

template <class Words>
using Products = std::array<std::array<typename Words::Sum, 2>, kColumns>;

// products[c][row] = the sum over w of panel[w][row] * words[c * column_stride + w * WordStride]
template <class Words, int WordStride>
KVATTN_INLINE Products<Words> multiply(const float* panel, const float* words,
                                       ptrdiff_t column_stride, int depth) {
  Products<Words> sums{};
  const float* end = panel + ptrdiff_t{depth} * kPanelRows;
#pragma GCC unroll 4
  do {
    KVATTN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const float* word = words + column * column_stride;
      sums[column][0] = Words::step(panel, word, sums[column][0]);
      sums[column][1] = Words::step(panel + kLanes, word, sums[column][1]);
    }
    panel += kPanelRows;
    words += WordStride;
  } while (panel != end);
  return sums;
}

template <class Words>
void score_panel(const PanelScores& job) {
  const auto* queries = static_cast<const float*>(job.queries);
  const auto* keys = static_cast<const float*>(job.keys);
  for (int first = 0; first < job.count; first += kColumns) {
    const auto dots =
        multiply<Words, 1>(queries, keys + first * job.key_stride, job.key_stride, job.words);
    const PanelVectors factors = load_panel(job.row_factors);
    KVATTN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      KVATTN_UNROLL
      for (int half = 0; half < 2; ++half) {
        F32 score = Words::value(dots[column][half]);
        if constexpr (Words::kValues > 1) score *= job.key_factors[first + column];
        store(job.scores + (first + column) * kPanelRows + half * kLanes, score * factors[half]);
      }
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

// What a step of the online softmax does to one vector of rows.
struct Rescale {
  F32 base;  // to subtract from the logits
  F32 keep;  // what earlier sums shrink by
};

KVATTN_INLINE Rescale raise_peaks(const PanelValues& job, int half) {
  const F32 before = load(job.peaks + half);
  std::array<F32, 4> peaks{before, before, before, before};
  for (int key = 0; key < job.count; key += 4) {
    KVATTN_UNROLL
    for (int i = 0; i < 4; ++i)
      peaks[i] = max(peaks[i], load(job.scores + (key + i) * kPanelRows + half));
  }
  const F32 peak = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
  store(job.peaks + half, peak);
  return {finite_peak(peak), exp(before - finite_peak(peak))};
}

// sums = sums * keep + (weights times V) * unit, with the weights where the scores were.
template <class Words>
KVATTN_INLINE void add_values(const PanelValues& job, const PanelFloats& keep,
                              const PanelFloats& unit) {
  const float* tile = static_cast<const float*>(job.values) + job.first / Words::kValues * kLanes;
  for (int first = 0; first < job.size; first += kColumns) {
    const float* words = tile + first / kLanes * kValueTileWords * kLanes + first % kLanes;
    const auto products = multiply<Words, kLanes>(job.scores, words, 1, job.count / Words::kValues);
    KVATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const F32 keeps = load(keep.data() + half * kLanes);
      const F32 units = load(unit.data() + half * kLanes);
      KVATTN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        float* sums = job.sums + (first + column) * kPanelRows + half * kLanes;
        store(sums, mul_add(Words::value(products[column][half]), units, load(sums) * keeps));
      }
    }
  }
}

inline void accumulate_panel_f32(const PanelValues& job) {
  PanelFloats keep;
  PanelFloats unit;
  for (int half = 0; half < kPanelRows; half += kLanes) {
    const Rescale rescale = raise_peaks(job, half);
    F32 total{};
    for (int at = half; at < job.count * kPanelRows; at += kPanelRows) {
      const F32 weight = exp(load(job.scores + at) - rescale.base);
      store(job.scores + at, weight);
      total += weight;
    }
    store(job.totals + half, mul_add(load(job.totals + half), rescale.keep, total));
    store(keep.data() + half, rescale.keep);
    store(unit.data() + half, splat(1.0F));
  }
  add_values<FloatWords>(job, keep, unit);
}

// Zeroes the V rows that are not finite, since 0 * NaN would reach queries that do not see them.
KVATTN_INLINE unsigned measure_values(float* rows, int padded, float* peaks) {
  unsigned faulty = 0;
  for (int row = 0; row < 2; ++row) {
    peaks[row] = greatest_magnitude(rows + row * padded, padded)[0];
    if (peaks[row] <= FLT_MAX) continue;
    std::memset(rows + row * padded, 0, sizeof(float) * padded);
    peaks[row] = 0;
    faulty |= 1U << row;
  }
  return faulty;
}

inline unsigned pack_values_f32(float* rows, int padded, int key, void* tile, float* peaks) {
  const unsigned faulty = measure_values(rows, padded, peaks + key);
  for (int i = 0; i < padded; i += kLanes) {
    float* to = static_cast<float*>(tile) + i * kValueTileWords + key * kLanes;
    store(to, load(rows + i));
    store(to + kLanes, load(rows + padded + i));
  }
  return faulty;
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
