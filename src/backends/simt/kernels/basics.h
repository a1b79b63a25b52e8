// Small pieces that all kernels use.
#pragma once

#include <cfloat>
#include <limits>

#include "backends/simt/arguments.h"
#include "backends/simt/vocabulary.h"
#include "formats/scalars.h"

namespace kvattn::simt {
namespace {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147181F;

// By value, unlike the standard ones: device code cannot refer to a constant of the host's.
template <class T>
KVATTN_DEVICE T least(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KVATTN_DEVICE T greatest(T a, T b) {
  return b > a ? b : a;
}
template <class T>
KVATTN_DEVICE T clamped(T value, T low, T high) {
  return least(greatest(value, low), high);
}

KVATTN_DEVICE Word magnitude_bits(float value) { return std::bit_cast<Word>(value) & 0x7FFFFFFF; }
KVATTN_DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
KVATTN_DEVICE bool is_finite(float value) { return magnitude(value) <= FLT_MAX; }
KVATTN_DEVICE int exponent_of(Word bits) { return static_cast<int>(bits >> 23) - 127; }
// Zero below the normal range.
KVATTN_DEVICE float power_of_two(int exponent) {
  return std::bit_cast<float>(greatest(exponent + 127, 0) << 23);
}
KVATTN_DEVICE float exp(float x) { return exp2(x * kLog2E); }
// What to subtract from logits. A row that has seen nothing must not get -inf minus -inf.
KVATTN_DEVICE float finite_peak(float peak) { return max_number(peak, -FLT_MAX); }

KVATTN_DEVICE int misalignment(const void* address, int bytes) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) & (bytes - 1));
}

// Over Lanes neighbouring lanes, which all get the same bits. On AMD, each shuffle's address would
// otherwise keep a register throughout the main loop.
template <int Lanes>
KVATTN_DEVICE float sum_over_lanes(float value) {
  KVATTN_UNROLL
  for (int lanes = 1; lanes < Lanes; lanes *= 2) value += shuffle_xor(value, opaque(lanes));
  return value;
}

template <int Lanes>
KVATTN_DEVICE float max_over_lanes(float value) {
  KVATTN_UNROLL
  for (int lanes = 1; lanes < Lanes; lanes *= 2)
    value = max_number(value, shuffle_xor(value, lanes));
  return value;
}

template <class T>
KVATTN_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

// Calls use(Constant<format>), for a format from First to Last that is the same in all threads.
template <int First, int Last, class Use>
KVATTN_DEVICE void with_format(kva_format format, Use use) {
  if constexpr (First == Last) {
    use(Constant<First>{});
  } else if (constexpr int kMiddle = (First + Last) / 2; format <= kMiddle) {
    with_format<First, kMiddle>(format, use);
  } else {
    with_format<kMiddle + 1, Last>(format, use);
  }
}
inline constexpr int kLastFormat = kFormats.size();

template <class Use>
KVATTN_DEVICE void with_any_format(kva_format format, Use use) {
  with_format<1, kLastFormat>(format, use);
}
template <class Use>
KVATTN_DEVICE void with_float_format(kva_format format, Use use) {
  with_format<KVA_FORMAT_F32, KVA_FORMAT_BF16>(format, use);
}

// ---- Single values of a row in f32, f16 or bf16 ----

KVATTN_DEVICE float load_float(kva_format format, const std::byte* row, int64_t index) {
  if (format == KVA_FORMAT_F32) return std::bit_cast<float>(load_words<1>(row + 4 * index)[0]);
  const Word bits = load<Half>(row + 2 * index);
  return format == KVA_FORMAT_F16 ? low_half(bits) : std::bit_cast<float>(bits << 16);
}

KVATTN_DEVICE void store_float(kva_format format, std::byte* row, int64_t index, float value) {
  if (format != KVA_FORMAT_F32) {
    store(row + 2 * index, format == KVA_FORMAT_F16 ? to_f16(value) : to_bf16(value));
  } else if (misalignment(row, 4) == 0) {
    store(row + 4 * index, value);
  } else {
    store(row + 4 * index, static_cast<Half>(std::bit_cast<Word>(value)));
    store(row + 4 * index + 2, static_cast<Half>(std::bit_cast<Word>(value) >> 16));
  }
}

// From `first` on, but no more than `count`.
KVATTN_DEVICE void store_floats(kva_format format, std::byte* row, int first, int count,
                                const std::array<float, 4>& four) {
  if (count >= 4 && format == KVA_FORMAT_F32 && misalignment(row, 16) == 0) {
    store(row + 4 * first, std::bit_cast<Words<4>>(four));
  } else if (count >= 4 && format == KVA_FORMAT_F16 && misalignment(row, 8) == 0) {
    store(row + 2 * first,
          Words<2>{{pack_halves(four[0], four[1]), pack_halves(four[2], four[3])}});
  } else {
    KVATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i < count) store_float(format, row, first + i, four[i]);
    }
  }
}

KVATTN_DEVICE float load_scalar(const Operand& scalars, int64_t batch, int64_t head,
                                int64_t token) {
  return load_float(KVA_FORMAT_F32, scalars.row(batch, head, token), 0);
}

KVATTN_DEVICE int64_t load_index(const Indices& indices, int64_t at) {
  return indices.width == 4 ? load<int32_t>(indices.data + 4 * at)
                            : load<int64_t>(indices.data + 8 * at);
}

KVATTN_DEVICE bool is_refused(const int32_t* refusal) {
  return refusal != nullptr && load<int32_t>(refusal) != 0;
}

// Refuses the call, and keeps the fault if it is the first.
KVATTN_DEVICE void report(const Fault& found, Fault* log, Refusal refusal) {
  store(refusal, 1);
  if (atomic_claim(reinterpret_cast<int32_t*>(&log->kind), found.kind)) *log = found;
}

struct RowIndex {
  int64_t batch, head, token;
};

KVATTN_DEVICE RowIndex row_at(const RowRange& rows, int index) {
  const int64_t row = rows.first + index;
  return {row / rows.heads / rows.tokens, row % rows.heads, row / rows.heads % rows.tokens};
}

}  // namespace
}  // namespace kvattn::simt
