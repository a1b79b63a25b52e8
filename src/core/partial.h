// Attention over some of the keys is a value, and two such values merge into one.
#pragma once

#include <cmath>
#include <limits>

#include "core/view.h"

namespace kvattn {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Goes with a row of sums, the sum of exp(logit - peak) * V over the keys so far.
struct Weight {
  float peak = kHidden;  // the greatest logit
  float total = 0;       // the sum of exp(logit - peak); 0 exactly when no key was seen
};

// Adds the keys of `other` and `other_sums` to `weight` and `sums`.
inline void merge_row(Weight& weight, float* sums, const Weight& other, const float* other_sums,
                      int64_t size) {
  if (other.total == 0) return;
  const float peak = std::max(weight.peak, other.peak);
  const float keep = weight.total == 0 ? 0 : std::exp(weight.peak - peak);
  const float add = std::exp(other.peak - peak);
  for (int64_t i = 0; i < size; ++i) sums[i] = sums[i] * keep + other_sums[i] * add;
  weight = {peak, weight.total * keep + other.total * add};
}

// Where finished rows go.
struct Destination {
  const View& output;
  const View& log_sum_exp;
  const View& sinks;

  // Counts the sink, normalises `sums` in place and stores the row.
  void finish(const RowIndex& at, Weight weight, float* sums) const;
};

}  // namespace kvattn
