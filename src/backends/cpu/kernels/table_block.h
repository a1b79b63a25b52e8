// The f32 table, with what byte shuffles and dot products can do better.
#pragma once

#include "backends/cpu/kernels/panel_int8.h"
#include "backends/cpu/kernels/stream_blocks.h"
#include "backends/cpu/kernels/table_f32.h"

namespace kvattn::cpu {
namespace {

constexpr Order unless_natural(Order order) {
  return std::ranges::is_sorted(order) ? Order{} : order;
}

constexpr Kernels block_kernels() {
  Kernels kernels = f32_kernels();
  kernels.formats = per_format([&]<const Format & F>() -> FormatKernels {
    if constexpr (F.is_float()) {
      return kernels.of(F);
    } else {
      using B = Blocks<F>;
      return {.to_floats = B::to_floats,
              .order = unless_natural(B::kOrderAlong),
              .score = score_blocks<F>,
              .accumulate = accumulate_blocks<F>,
              .quantize_query = quantize_query<F>,
              .score_order = unless_natural(B::kOrderAcross),
              .arithmetic = kUnits<typename B::Levels> == 4 ? "int8" : "int16",
              .encode = kernels.of(F).encode};
    }
  });
  if constexpr (kHasByteDots) {
    kernels.values_int8 = {pack_values_int8, close_values_int8, accumulate_panel_int8};
  }
  return kernels;
}

}  // namespace
}  // namespace kvattn::cpu
