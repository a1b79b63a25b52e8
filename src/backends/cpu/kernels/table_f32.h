// A complete table that needs only the f32 vocabulary.
#pragma once

#include "backends/cpu/kernels/encode.h"
#include "backends/cpu/kernels/encode_uniform.h"
#include "backends/cpu/kernels/feedback.h"
#include "backends/cpu/kernels/in_place.h"
#include "backends/cpu/kernels/interleaved.h"
#include "backends/cpu/kernels/multiply.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/uniform_rows.h"
#include "backends/cpu/kernels/unpack_f32.h"
#include "formats/codec.h"

namespace kvattn::cpu {
namespace {

constexpr Kernels f32_kernels() {
  return {
      .lanes = kLanes,
      .key_step = std::max(4 * kLanes, 4 * kStepWords),
      .panel_rows = 4 * kMaxRows,
      .formats = per_format([]<const Format & F>() -> FormatKernels {
        if constexpr (F.is_float()) {
          return {.decode = widen_floats<F>,
                  .keys = {{"f32"}, copy_query, score_in_place<F>},
                  .values = {{"f32"}, softmax<kFineExp>, accumulate_in_place<F>},
                  .encode = narrow_floats<F>};
        } else if constexpr (F.is_uniform()) {
          return {.decode = decode_uniform_row<F.low.bits>,
                  .float_keys = {{"f32", 1, unpack_interleaved_f32<F.low.bits, true>},
                                 copy_query,
                                 score_tile<FloatDots>},
                  .float_values = {{"f32", 1, unpack_interleaved_f32<F.low.bits, false>},
                                   softmax<kFineExp>,
                                   accumulate_float_tile}};
        } else {
          return {.decode = [](const FormatKernels& /*format*/, const std::byte* row, int size,
                               float* out) { decode_row(F, row, size, out); },
                  .encode = encode_blocks<F>};
        }
      }),
      .keys_f32 = {{"f32", 1, unpack_keys_f32}, copy_query, score_tile<FloatDots>},
      .greatest_visible = greatest_visible,
      .finish_logits = finish_logits,
      .merge_rows = merge_rows,
      .greatest_magnitude = greatest_magnitude,
      .multiply_by_key = multiply_by_key,
      .rotate = rotate_row,
      .prepare_feedback = prepare_feedback,
      .encode_uniform = encode_uniform,
      .survey_mask = survey_mask,
      .visible_bits = visible_bits,
  };
}

}  // namespace
}  // namespace kvattn::cpu
