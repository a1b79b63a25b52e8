// Merging finished results.
#pragma once

#include "core/cancellation.h"
#include "core/partial.h"

namespace kvattn {

class Backend;

// The inputs of a merge, after validation.
struct Parts {
  const kva_partials& given;
  Handles handles;

  [[nodiscard]] View output(int64_t index) const;
  [[nodiscard]] View log_sum_exp(int64_t index) const;
};

// Validates first.
void merge(const Backend& backend, const kva_partials& partials, const RowLaunch& how);

// In host memory, for some of the output's all_tokens().
void merge_plainly(const Parts& parts, const Destination& destination, Range tokens,
                   const Cancellation& cancellation);

}  // namespace kvattn
