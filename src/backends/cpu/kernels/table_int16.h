// The block table, with int16 prefill for processors that multiply it faster than f32.
#pragma once

#include "backends/cpu/kernels/panel_int16.h"
#include "backends/cpu/kernels/table_block.h"

namespace kvattn::cpu {
namespace {

constexpr Kernels int16_kernels() {
  Kernels kernels = block_kernels();
  kernels.quantize_rows = quantize_rows;
  kernels.score_int16 = score_panel<ShortWords>;
  kernels.values_int16 = {.pack = pack_values_int16, .accumulate = accumulate_panel_int16};
  return kernels;
}

}  // namespace
}  // namespace kvattn::cpu
