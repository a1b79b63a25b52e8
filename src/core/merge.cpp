#include "core/merge.h"

#include "core/backend.h"
#include "core/error.h"
#include "core/float_mode.h"
#include "formats/codec.h"

namespace kvattn {
namespace {

void check(const Parts& parts, const Destination& to) {
  const kva_partials& partials = parts.given;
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
    const View output = parts.output(index);
    const View log_sum_exp = parts.log_sum_exp(index);
    require_float(output);
    require_shape(output, to.output);
    require_scalars(log_sum_exp, to.output);
    require_same_or_apart(to.output, output);
    require_same_or_apart(to.log_sum_exp, log_sum_exp);
    require_apart(to.output, {&log_sum_exp});
    require_apart(to.log_sum_exp, {&output});
  }
}

// The row of a tensor that has passed `check`.
const std::byte* row_of(const kva_tensor& tensor, const RowIndex& at) {
  return View{.data = address_of("", tensor.data, {}),
              .batch_stride = tensor.batch_stride,
              .head_stride = tensor.head_stride,
              .token_stride = tensor.token_stride}
      .row(at);
}

}  // namespace

View Parts::output(int64_t index) const {
  return view_of("an entry of outputs", given.outputs[index], handles);
}

View Parts::log_sum_exp(int64_t index) const {
  return view_of("an entry of log_sum_exps", given.log_sum_exps[index], handles);
}

void merge(const Backend& backend, const kva_partials& partials, const RowLaunch& how) {
  const Parts parts{partials, backend.handles()};
  const View output = view_of("output", partials.output, parts.handles);
  const View log_sum_exp = optional_view_of("log_sum_exp", partials.log_sum_exp, parts.handles);
  const View sinks = optional_view_of("sinks", partials.sinks, parts.handles);
  const Destination destination{output, log_sum_exp, sinks};
  check(parts, destination);
  backend.merge(parts, destination, how);
}

void merge_plainly(const Parts& parts, const Destination& destination, Range tokens,
                   const Cancellation& cancellation) {
  const kva_partials& partials = parts.given;
  const View& output = destination.output;
  const FloatMode mode(Subnormals::flush);
  std::array<float, kMaxHeadSize> sums{};
  std::array<float, kMaxHeadSize> values{};
  CancellationPoller poller(cancellation);
  for_each_row(output, tokens, [&](const RowIndex& at) {
    poller.advance(partials.count * output.size);
    SoftmaxState state;
    std::fill_n(sums.begin(), output.size, 0.0F);
    for (int64_t index = 0; index < partials.count; ++index) {
      // A finished row is a partial one whose row_max is its log-sum-exp and whose row_sum is 1.
      const auto row_max = read<float>(row_of(partials.log_sum_exps[index], at));
      if (row_max == kHidden) continue;
      const kva_tensor& part = partials.outputs[index];
      decode_row(format_of("", part.format), row_of(part, at), output.size, values.data());
      merge_row(state, sums.data(), {row_max, 1}, values.data(), output.size);
    }
    destination.finish(at, state, sums.data());
  });
}

}  // namespace kvattn
