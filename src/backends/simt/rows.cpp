#include "backends/simt/rows.h"

#include "backends/simt/operands.h"
#include "core/error.h"

namespace kvattn::simt {
namespace {

// AMD counts a launch's threads in 32 bits.
constexpr int64_t kMaxLaunchGroups = 1 << 23;

template <class Arguments>
void launch_rows(const Gpu& gpu, Kernel kernel, Arguments call, const Shape& shape,
                 int64_t groups_per_row, void* queue) {
  const int64_t step = kMaxLaunchGroups / groups_per_row;
  for (int64_t first = 0; first < shape.rows(); first += step) {
    call.rows = {first, shape.heads, shape.tokens};
    gpu.launch_utility(kernel, std::min(step, shape.rows() - first) * groups_per_row, call, queue);
  }
}

Codec codec_of(const Format& format) {
  Codec codec{format, static_cast<int>(format.levels.size())};
  std::ranges::copy(format.levels, codec.levels.begin());
  std::ranges::copy(format.thresholds, codec.thresholds.begin());
  return codec;
}

}  // namespace

void launch_convert(const Gpu& gpu, const View& from, const View& to,
                    std::optional<Direction> rotation, void* queue) {
  if (from.rows() * from.size == 0) return;
  const bool inverse = rotation == Direction::inverse;
  ConvertArguments call{.from = operand_of(from),
                        .to = operand_of(to),
                        .from_codec = codec_of(*from.format),
                        .to_codec = codec_of(*to.format),
                        .runs_per_row = static_cast<int>(ceil_div(from.size, kUtilityThreads)),
                        .rotates = rotation.has_value(),
                        .before = inverse ? turbo::kS2 : turbo::kS1,
                        .after = inverse ? turbo::kS1 : turbo::kS2};
  if (!to.format->is_float()) {
    call.refusal = gpu.new_refusal(queue);
    call.fault = gpu.fault();
    launch_rows(gpu, kConvert, call, from, call.runs_per_row, queue);
    call.fault = nullptr;
  }
  launch_rows(gpu, kConvert, call, from, call.runs_per_row, queue);
}

void launch_merge(const Gpu& gpu, const Parts& parts, const kvattn::Destination& destination,
                  void* queue) {
  if (parts.given.count > kMaxMergeParts) {
    fail(KVA_UNSUPPORTED, "count is ", parts.given.count, "; a GPU merges at most ", kMaxMergeParts,
         " parts at a time, so merge them in stages");
  }
  MergePartsArguments call{.count = static_cast<int>(parts.given.count),
                           .destination = destination_of(destination)};
  for (int part = 0; part < call.count; ++part) {
    call.outputs[part] = operand_of(parts.output(part));
    call.log_sum_exps[part] = operand_of(parts.log_sum_exp(part));
  }
  launch_rows(gpu, kMergeParts, call, destination.output, 1, queue);
}

}  // namespace kvattn::simt
