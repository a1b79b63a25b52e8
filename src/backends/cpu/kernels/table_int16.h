// The f32 table, with what the integer vocabulary can do better.
#pragma once

#include "backends/cpu/kernels/stream_int16.h"
#include "backends/cpu/kernels/table_f32.h"

namespace kvattn::cpu {
namespace {

constexpr Kernels int16_kernels(unsigned needs) {
  Kernels kernels = f32_kernels(needs);
  kernels.formats = per_format([&]<const Format & F>() -> FormatKernels {
    if constexpr (F.is_float()) {
      return kernels.of(F);
    } else {
      return {.to_floats = Blocks<F>::to_floats,
              .float_order = Blocks<F>::kByteOrder,
              .score = score_blocks<F>,
              .accumulate = accumulate_blocks<F>,
              .score_order = Blocks<F>::kShortOrder,
              .accumulate_order = kAccumulateOrder<F>};
    }
  });
  kernels.panel_int16 = {score_panel<ShortWords>, pack_values_int16, accumulate_panel_int16};
  kernels.quantize_row = quantize_row;
  kernels.quantize_query = quantize_query;
  kernels.has_integers = true;
  return kernels;
}

}  // namespace
}  // namespace kvattn::cpu
