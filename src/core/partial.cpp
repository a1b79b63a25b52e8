#include "core/partial.h"

#include "formats/codec.h"

namespace kvattn {

void Destination::finish(const RowIndex& at, Weight weight, float* sums) const {
  float share = 1;  // of the sums, once they are relative to a peak that includes the sink
  if (const float sink = sinks ? sinks.scalar({0, at.head, 0}) : kHidden; sink != kHidden) {
    const float peak = std::max(weight.peak, sink);
    share = std::exp(weight.peak - peak);
    weight = {peak, weight.total * share + std::exp(sink - peak)};
  }
  const float factor = weight.total == 0 ? 0 : share / weight.total;
  // Adding zero turns -0 into +0, the one bit that could tell how the work was cut.
  for (int64_t i = 0, size = output.size; i < size; ++i) sums[i] = sums[i] * factor + 0.0F;
  encode_row(*output.format, sums, output.size, output.row(at));
  if (log_sum_exp) {
    write(log_sum_exp.row(at), weight.total == 0 ? kHidden : weight.peak + std::log(weight.total));
  }
}

}  // namespace kvattn
