// The online softmax, over rows of scores with a lane for each key.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

inline void finish_logits(const LogitJob& job) {
  const auto update = [scores = job.scores, range = job.range](auto change) {
    for (int64_t key = range.begin; key < range.end; key += kLanes)
      store(scores + key, change(load(scores + key), key));
  };
  if (const float offset = job.offset; offset != 0)
    update([=](F32 score, int64_t /*key*/) { return score + offset; });
  if (const float cap = job.softcap; cap != 0)
    update([=](F32 score, int64_t /*key*/) { return soft_cap(score, cap); });
  if (const float* bias = job.bias) {
    // A hidden key's score may be NaN, so it is replaced, not added to.
    update([=, slope = splat(job.slope)](F32 score, int64_t key) {
      const F32 entry = load(bias + key);
      return entry == kHidden ? entry : mul_add(entry, slope, score);
    });
  }
}

inline float greatest_visible(const float* values, const float* bias, Range range) {
  F32 greatest{};
  for (int64_t key = range.begin; key < range.end; key += kLanes) {
    const F32 some = load(values + key);
    greatest = max_magnitude(greatest, bias == nullptr               ? some
                                       : load(bias + key) == kHidden ? 0
                                                                     : some);
  }
  return across<max_magnitude>(greatest)[0];
}

// The rows go side by side, since each alone is a long chain of dependent steps.
template <const auto& Fit, int Rows>
KVATTN_INLINE void softmax_rows(const SoftmaxJob& job, int first_row) {
  float* scores = job.scores + first_row * kTileKeys;
  SoftmaxState* states = job.states + first_row;
  const Range range = job.range;
  Quad maxima{};
  F32 earlier_maxima{};
  F32 earlier_sums{};
  F32 offsets{};
  unroll<Rows>([&](int row) KVATTN_LAMBDA {
    const I32 is_own = lane_indices() == row;
    maxima[row] = splat(kHidden);
    earlier_maxima = is_own ? splat(states[row].row_max) : earlier_maxima;
    earlier_sums = is_own ? splat(states[row].row_sum) : earlier_sums;
    if (job.offsets != nullptr) offsets = is_own ? splat(job.offsets[first_row + row]) : offsets;
  });
  for (int64_t key = range.begin; key < range.end; key += kStrip) {
    unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
      maxima[n % Rows] =
          max(maxima[n % Rows], load(scores + n % Rows * kTileKeys + key + n / Rows * kLanes));
    });
  }
  const F32 greatest = across_four<max>(maxima);
  const F32 row_maxima = max(earlier_maxima, greatest + offsets);
  const F32 bases = finite_max(row_maxima);
  // Taking a huge offset off again need not give back the greatest score.
  const F32 score_bases = greatest + offsets == bases ? greatest : max(bases - offsets, greatest);
  Quad sums{};
  for (int64_t key = range.begin; key < range.end; key += kLanes) {
    if (key % 32 == 0) job.prefetcher.advance(12 * Rows * 32 / kLanes);

    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      float* at = scores + row * kTileKeys + key;
      const F32 weight = exp<Fit>(load(at) - score_bases[row]);
      store(at, weight);
      sums[row] += weight;
    });
  }
  const F32 rescales = exp(earlier_maxima - bases);
  const F32 row_sums = mul_add(earlier_sums, rescales, across_four<add>(sums));
  store_first<Rows>(job.rescales + first_row, rescales);
  unroll<Rows>([&](int row) KVATTN_LAMBDA { states[row] = {row_maxima[row], row_sums[row]}; });
}

template <const auto& Fit>
void softmax(const SoftmaxJob& job) {
  for_row_shares<4>(job.rows, [&](auto rows, int first, int count) KVATTN_LAMBDA {
    for (int row = first; row < first + count; row += rows) softmax_rows<Fit, rows>(job, row);
  });
}

inline void merge_rows(SoftmaxState* states, float* sums, const SoftmaxState* others,
                       const float* other_sums, int rows, int padded) {
  for (int row = 0; row < rows; ++row, sums += padded, other_sums += padded) {
    SoftmaxState& state = states[row];
    const SoftmaxState other = others[row];
    if (other.row_sum == 0) continue;
    const float row_max = state.row_max < other.row_max ? other.row_max : state.row_max;
    const F32 rescale = exp(state.row_max - finite_max(splat(row_max)));
    const F32 share = exp(other.row_max - finite_max(splat(row_max)));
    for (int i = 0; i < padded; i += kLanes)
      store(sums + i, mul_add(load(other_sums + i), share, load(sums + i) * rescale));
    state = {row_max, state.row_sum * rescale[0] + other.row_sum * share[0]};
  }
}

}  // namespace
}  // namespace kvattn::cpu
