#include "core/partial.h"

#include "formats/codec.h"

namespace kvattn {

void Destination::finish(const RowIndex& at, SoftmaxState state, float* sums) const {
  float share = 1;  // of the sums, once they are relative to a row_max that includes the sink
  if (const float sink = sinks ? sinks.scalar({0, at.head, 0}) : kHidden; sink != kHidden) {
    const float row_max = std::max(state.row_max, sink);
    share = std::exp(state.row_max - row_max);
    state = {row_max, state.row_sum * share + std::exp(sink - row_max)};
  }
  const float factor = state.row_sum == 0 ? 0 : share / state.row_sum;
  // Adding zero turns -0 into +0, the one bit that could tell how the work was cut.
  for (int64_t i = 0, size = output.size; i < size; ++i) sums[i] = sums[i] * factor + 0.0F;
  encode_row(*output.format, sums, output.size, output.row(at));
  if (log_sum_exp) {
    write(log_sum_exp.row(at),
          state.row_sum == 0 ? kHidden : state.row_max + std::log(state.row_sum));
  }
}

}  // namespace kvattn
