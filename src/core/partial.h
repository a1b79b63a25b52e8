// Attention over some of the keys is a value, and two such values merge into one.
#pragma once

#include <cmath>
#include <limits>

#include "core/view.h"

namespace kvattn {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Goes with a row of sums, the sum of exp(logit - row_max) * V over the keys so far.
struct SoftmaxState {
  float row_max = kHidden;  // the greatest logit
  float row_sum = 0;        // the sum of exp(logit - row_max); 0 exactly when no key was seen
};

// Adds the keys of `other` and `other_sums` to `state` and `sums`.
inline void merge_row(SoftmaxState& state, float* sums, const SoftmaxState& other,
                      const float* other_sums, int64_t size) {
  if (other.row_sum == 0) return;
  const float row_max = std::max(state.row_max, other.row_max);
  const float rescale = state.row_sum == 0 ? 0 : std::exp(state.row_max - row_max);
  const float add = std::exp(other.row_max - row_max);
  for (int64_t i = 0; i < size; ++i) sums[i] = sums[i] * rescale + other_sums[i] * add;
  state = {row_max, state.row_sum * rescale + other.row_sum * add};
}

// Where finished rows go.
struct Destination {
  const View& output;
  const View& log_sum_exp;
  const View& sinks;

  // Counts the sink, normalises `sums` in place and stores the row.
  void finish(const RowIndex& at, SoftmaxState state, float* sums) const;
};

}  // namespace kvattn
