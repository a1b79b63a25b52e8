// Judges an answer against the float64 reference, by the accuracy table.
#pragma once

#include <optional>

#include "harness/case.h"

namespace kvattn::harness {

kva_context_options options_for(const kva_target_info& target, int threads);

inline bool is_gpu(kva_backend backend) {
  return backend != KVA_BACKEND_CPU && backend != KVA_BACKEND_REFERENCE;
}

// With a device, each GPU target is on its backend's device of that number, even a software driver.
std::vector<kva_target_info> targets_on(std::optional<int> device);

// A context for each target that can run on this machine, other than the reference.
std::vector<kva::Context> available_contexts(int threads, std::optional<kva_backend> only = {},
                                             std::optional<int> device = {});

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
