// Judges an answer against the float64 reference, by the accuracy table.
#pragma once

#include "harness/case.h"

namespace kvattn::harness {

struct Errors {
  // Normalised mean squared error of the output rows. Infinite for NaN, or a zero row that is not.
  double mean = 0, worst = 0;
  // The greatest error of a log-sum-exp, relative where its magnitude is above 1.
  double log_sum_exp = 0;

  // Above 1, the answer is out of bounds.
  [[nodiscard]] double share_of(double bound) const;
};

Errors compare(const Answer& answer, const Answer& expected);

// On the mean error. No row may exceed ten times it.
double error_bound(const kva_attention& attention, Data data);

}  // namespace kvattn::harness
