// A complete table that needs only the f32 vocabulary.
#pragma once

#include "backends/cpu/kernels/encode.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/stream.h"
#include "formats/codec.h"

namespace kvattn::cpu {
namespace {

constexpr Kernels f32_kernels() {
  return {
      .lanes = kLanes,
      .formats = per_format([]<const Format & F>() -> FormatKernels {
        if constexpr (F.is_float()) {
          return {.to_floats = widen_floats<F>,
                  .score = score_floats<F>,
                  .accumulate = accumulate_floats<F>,
                  .encode = narrow_floats<F>};
        } else {
          return {.to_floats = [](const std::byte* row, int size,
                                  float* out) { decode_row(F, row, size, out); },
                  .encode = encode_blocks<F>};
        }
      }),
      .survey_mask = survey_mask,
      .visible_bits = visible_bits,
      .rows_to_panel = rows_to_panel,
      .panel_to_rows = panel_to_rows,
      .finish_logits = finish_panel_logits,
      .score_f32 = score_panel<FloatWords>,
      .values_f32 = {.pack = pack_values_f32, .accumulate = accumulate_panel_f32},
      .stream_softmax = stream_softmax,
      .merge_rows = merge_rows,
      .greatest_magnitude = greatest_magnitude,
  };
}

}  // namespace
}  // namespace kvattn::cpu
