#include "core/merge.h"

#include "core/error.h"
#include "core/float_mode.h"
#include "core/partial.h"
#include "core/problem.h"
#include "formats/codec.h"

namespace kvattn {
namespace {

struct Part {
  View output, log_sum_exp;
};

Part part_at(const kva_partials& partials, int64_t index) {
  return {view_of("an entry of outputs", partials.outputs[index], Handles::required),
          view_of("an entry of log_sum_exps", partials.log_sum_exps[index], Handles::required)};
}

void check(const kva_partials& partials, const Destination& to) {
  require(partials.count >= 1, "count is ", partials.count, "; a merge needs at least 1 part");
  require(partials.outputs != nullptr, "outputs is null");
  require(partials.log_sum_exps != nullptr, "log_sum_exps is null");
  require_float(to.output);
  require(to.output.size >= 1 && to.output.size <= kMaxHeadSize, "output has head size ",
          to.output.size, "; it must be from 1 to ", kMaxHeadSize);
  require_scalars(to.log_sum_exp, to.output);
  require_scalars(to.sinks, {1, to.output.heads, 1});
  require_writable(to.output);
  require_writable(to.log_sum_exp);
  require_apart(to.output, {&to.log_sum_exp, &to.sinks});
  require_apart(to.log_sum_exp, {&to.sinks});
  for (int64_t index = 0; index < partials.count; ++index) {
    const Part part = part_at(partials, index);
    require_float(part.output);
    require_shape(part.output, to.output);
    require_scalars(part.log_sum_exp, to.output);
    require_same_or_apart(to.output, part.output);
    require_same_or_apart(to.log_sum_exp, part.log_sum_exp);
    require_apart(to.output, {&part.log_sum_exp});
    require_apart(to.log_sum_exp, {&part.output});
  }
}

// The row of a tensor that has passed `check`.
const std::byte* row_of(const kva_tensor& tensor, const RowIndex& at) {
  return View{.data = address_of("", tensor.data),
              .batch_stride = tensor.batch_stride,
              .head_stride = tensor.head_stride,
              .token_stride = tensor.token_stride}
      .row(at);
}

}  // namespace

void merge(const kva_partials& partials) {
  const View output = view_of("output", partials.output, Handles::required);
  const View log_sum_exp = optional_view_of("log_sum_exp", partials.log_sum_exp, Handles::required);
  const View sinks = optional_view_of("sinks", partials.sinks, Handles::required);
  const Destination destination{output, log_sum_exp, sinks};
  check(partials, destination);

  const FloatMode mode(Subnormals::flush);
  std::array<float, kMaxHeadSize> sums{};
  std::array<float, kMaxHeadSize> values{};
  for_each_row(output, [&](const RowIndex& at) {
    Weight weight;
    std::fill_n(sums.begin(), output.size, 0.0F);
    for (int64_t index = 0; index < partials.count; ++index) {
      // A finished row is a partial one whose peak is its log-sum-exp and whose total is 1.
      const auto peak = read<float>(row_of(partials.log_sum_exps[index], at));
      if (peak == kHidden) continue;
      const kva_tensor& part = partials.outputs[index];
      decode_row(format_of("", part.format), row_of(part, at), output.size, values.data());
      merge_row(weight, sums.data(), {peak, 1}, values.data(), output.size);
    }
    destination.finish(at, weight, sums.data());
  });
}

}  // namespace kvattn
