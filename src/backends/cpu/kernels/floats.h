// Reading float formats: rows of the cache, and masks.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

// As Minifloat::to_halves, and then to f32.
template <Minifloat M>
KVATTN_INLINE F32 load_minifloats(const std::byte* from) {
  constexpr int16_t kMagnitude = 0x7F << M.half_shift();
  constexpr int16_t kKept = INT16_MIN | kMagnitude;
  const auto shifted = load_signed_bytes(from) << M.half_shift();
  const auto halves = (shifted & kKept) | ((shifted & kMagnitude) == kMagnitude);
  return load_f16(&halves);
}

// What load_floats gives is too small by this power of two. Products apply it to their sums.
template <const Format& F>
inline constexpr float kLoadFactor = F.is_minifloat() ? F.minifloat().half_factor() : 1;

template <const Format& F>
KVATTN_INLINE F32 load_floats(const std::byte* row, ptrdiff_t index) {
  const std::byte* from = row + index * F.block_bytes();
  if constexpr (F.encoding == Encoding::f32) return read<F32>(from);
  if constexpr (F.encoding == Encoding::f16) return load_f16(from);
  if constexpr (F.encoding == Encoding::bf16) return load_bf16(from);
  if constexpr (F.is_minifloat()) return load_minifloats<F.minifloat()>(from);
}

template <const Format& F>
void widen_floats(const FormatKernels& /*format*/, const std::byte* row, int size, float* padded) {
  int done = 0;
#pragma GCC unroll 4
  for (; done + kLanes <= size; done += kLanes)
    store(padded + done, load_floats<F>(row, done) * kLoadFactor<F>);
  if (done < size) {  // a whole vector could cross into an unmapped page
    std::array<std::byte, sizeof(F32)> tail{};
    std::memcpy(tail.data(), row + F.row_bytes(done), F.row_bytes(size - done));
    store(padded + done, load_floats<F>(tail.data(), 0) * kLoadFactor<F>);
    done += kLanes;
  }
  for (; done % kRowPadding != 0; done += kLanes) store(padded + done, F32{});
}

inline Coverage survey_mask(const std::byte* entries, int64_t bytes, uint32_t hidden) {
  constexpr int64_t kStep = sizeof(I32);
  if (bytes < kStep) return Coverage::mixed;
  const I32 pattern = splat(static_cast<int32_t>(hidden));
  I32 any_set = read<I32>(entries + bytes - kStep);
  I32 all_set = any_set;
  for (int64_t at = 0; at < bytes - kStep; at += kStep) {
    any_set |= read<I32>(entries + at);
    all_set &= read<I32>(entries + at);
  }
  if (differing_lanes(any_set, I32{}) == 0) return Coverage::open;
  const bool all_hidden =
      (differing_lanes(any_set, pattern) | differing_lanes(all_set, pattern)) == 0;
  return all_hidden ? Coverage::hidden : Coverage::mixed;
}

inline uint64_t visible_bits(const float* bias) {
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += kLanes) {
    bits |= uint64_t{differing_lanes(read<I32>(bias + i), as<I32>(splat(kHidden)))} << i;
  }
  return bits;
}

}  // namespace
}  // namespace kvattn::cpu
