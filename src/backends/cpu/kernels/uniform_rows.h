// Reading a uniform format that lies row by row, as in a cache's latent layers.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

// kLanes codes, from code First of the 16 at `codes`. Each 32-bit load ends with the last code that
// it is for, so none passes the row's end; the row's scale gives the first one room.
template <int Bits, int First>
KVATTN_INLINE I32 load_uniform_codes(const std::byte* codes) {
  constexpr int kPerLoad = Bits <= 4 ? 8 : 4;
  const I32 index = lane_indices() + First;
  I32 words{};
  I32 shifts{};
  unroll<(kLanes + kPerLoad - 1) / kPerLoad>([&](int i) KVATTN_LAMBDA {
    const int first = (First / kPerLoad + i) * kPerLoad;
    const int start = ((first + kPerLoad) * Bits + 7) / 8 - 4;
    words = index >= first ? splat(read<int32_t>(codes + start)) : words;
    shifts = index >= first ? index * Bits - 8 * start : shifts;
  });
  return words >> shifts & ((1 << Bits) - 1);
}

template <int Bits>
void decode_uniform_row(const FormatKernels& /*format*/, const std::byte* row, int size,
                        float* padded) {
  const F32 scale = splat(from_f16(read<uint16_t>(row)));
  const std::byte* codes = row + sizeof(uint16_t);
  for (int done = 0; done < size; done += 16, codes += 2 * Bits) {
    unroll<16 / kLanes>([&](auto i) KVATTN_LAMBDA {
      const I32 own = load_uniform_codes<Bits, i * kLanes>(codes);
      store(padded + done + i * kLanes, to_float(own + own - ((1 << Bits) - 1)) * scale);
    });
  }
  std::fill(padded + size, padded + padded_size(size), 0.0F);
}

}  // namespace
}  // namespace kvattn::cpu
