#include "backends/gpu/operands.h"

#include "core/error.h"

namespace kvattn::gpu {

int small(const char* name, int64_t count) {
  if (count > 1 << 30) fail(KVA_UNSUPPORTED, name, " is ", count, "; on a GPU the limit is 2^30");
  return static_cast<int>(count);
}

int alignment_of(const View& view) {
  const auto step = [](int64_t extent, int64_t stride) { return extent > 1 ? stride : 0; };
  const auto bits = static_cast<uint64_t>(
      16 | round_up(view.row_bytes(), 2) | step(view.batches, view.batch_stride) |
      step(view.heads, view.head_stride) | step(view.tokens, view.token_stride));
  return 1 << std::countr_zero(bits | reinterpret_cast<uintptr_t>(view.data));
}

Operand operand_of(const View& view) {
  if (!view) return {};
  if (alignment_of(view) < 2) {
    fail(KVA_UNSUPPORTED, view.name,
         " has a row at an odd address; on a GPU, its start and its strides must be even");
  }
  return {view.data,         view.batch_stride, view.head_stride,
          view.token_stride, view.format->id,   small("an operand's size", view.size)};
}

Indices indices_of(const IndexView& view) {
  if (view && reinterpret_cast<uintptr_t>(view.data) % view.width != 0) {
    fail(KVA_UNSUPPORTED, view.name, " is at ", static_cast<const void*>(view.data),
         "; on a GPU, that must be a multiple of ", view.width);
  }
  return {view.data, view.width};
}

Destination destination_of(const kvattn::Destination& views) {
  return {operand_of(views.output), operand_of(views.log_sum_exp), operand_of(views.sinks)};
}

}  // namespace kvattn::gpu
