// The f32 table, with what byte shuffles and integer dot products can do better.
#pragma once

#include "backends/cpu/kernels/accumulate.h"
#include "backends/cpu/kernels/interleaved_bytes.h"
#include "backends/cpu/kernels/query.h"
#include "backends/cpu/kernels/requantize.h"
#include "backends/cpu/kernels/table_f32.h"
#include "backends/cpu/kernels/unpack.h"

namespace kvattn::cpu {
namespace {

template <const Format& F, int Most>
inline constexpr BlockLevels kLevels = levels_of(F, Most);

// Whether integers up to Most give the format's levels within a relative squared error.
template <const Format& F, int Most>
constexpr bool fits(float error) {
  return kLevels<F, Most>.limit <= Most && table_error(F, kLevels<F, Most>.step) <= error;
}

inline constexpr float kRoundingError = 0.29F;  // 1 / sqrt(12)

template <class Dots>
inline constexpr const char* kArithmetic = Dots::kValues == 4 ? "int8" : "int16";

template <const Format& F, class Dots, int Most>
constexpr KeyPipeline key_pipeline() {
  constexpr Layout kLayout = layout_of(F);
  constexpr BlockLevels kOwn = kLevels<F, Most>;
  constexpr bool kWideTable = kOwn.step != 1;
  // A block's levels have at most twice this length, and typically a little less than it.
  constexpr float kRootOfBlock = F.block_values == 32 ? 5.66F : 11.32F;
  const float length = static_cast<float>(kOwn.limit) * kRootOfBlock / 2;
  return {{kArithmetic<Dots>, Dots::kValues, unpack_keys<kLayout, Dots, kWideTable>, kOwn,
           chunk_order<kLayout, key_element<kLayout, Dots::kValues>>()},
          quantize_query<Dots>,
          score_tile<Dots>,
          0x1p31F * 0.99F / (2 * length),
          Dots::kBiasesLevels ? static_cast<float>(kOwn.limit) : 0,
          kRoundingError * length * (kWideTable ? 1.5F : 1)};  // such a table is rounded too
}

template <const Format& F, class Dots, int Most>
constexpr ValuePipeline value_pipeline() {
  constexpr Layout kLayout = layout_of(F);
  constexpr BlockLevels kOwn = kLevels<F, Most>;
  return {{kArithmetic<Dots>, Dots::kValues, unpack_values<kLayout, Dots>, kOwn,
           chunk_order<kLayout, value_element<kLayout>>()},
          softmax<kCoarseExp>,
          accumulate_tile<Dots>};
}

// Levels stay bytes wherever the instruction set can multiply them. Those of K must be exact, since
// a logit's error grows with its size. V in fewer than 8 bits needs only one byte for its weights.
template <const Format& F>
constexpr FormatKernels block_kernels(FormatKernels kernels) {
  constexpr Layout kLayout = layout_of(F);
  constexpr int kMost = kMaxByteLevel;
  constexpr int kLimit = kLevels<F, kMost>.limit;
  kernels.decode = decode_blocks<kLayout>;
  kernels.order = chunk_order<kLayout, decoded_element<kLayout>>();
  if constexpr (fits<F, kMost>(0) && F.block_values == 4 * kStepWords) {
    kernels.keys = key_pipeline<F, ByteDots<false, kLimit>, kMost>();
  } else {
    kernels.keys = key_pipeline<F, ShortDots, kShortLimit>();
  }
  constexpr int kByte = F.levels.empty() ? 128 : 127;
  static_assert(fits<F, kByte>(2e-5F), "V's levels must fit a byte");
  if constexpr (constexpr int kTop = std::min(kMost, kByte); fits<F, kTop>(2e-5F)) {
    kernels.values =
        value_pipeline<F, ByteDots<(F.code_bits() < 8), kLevels<F, kTop>.limit>, kTop>();
  } else {
    kernels.values = value_pipeline<F, ShortDots, kByte>();
  }
  return kernels;
}

template <int Bits>
constexpr FormatKernels uniform_kernels(FormatKernels kernels) {
  if constexpr (constexpr int kHalf = 1 << (Bits - 1); kHalf <= kMaxByteLevel) {
    using KeyDots = ByteDots<false, kHalf>;
    using ValueDots = ByteDots<true, ValueCodes<Bits>::kLimit>;
    kernels.keys = {{"int8", 4, unpack_interleaved_scales<Bits, true>, {}, {}, false},
                    quantize_query<KeyDots>,
                    score_interleaved<Bits, KeyDots>,
                    0x1p20F,  // no row of bytes is as long
                    kHalf - 0.5F,
                    kRoundingError};
    kernels.values = {{"int8", 4, unpack_interleaved_scales<Bits, false>, {}, {}, false},
                      softmax<kCoarseExp>,
                      accumulate_tile<ValueDots, ValueCodes<Bits>>};
  }
  return kernels;
}

constexpr Kernels integer_kernels() {
  Kernels kernels = f32_kernels();
  kernels.formats = per_format([&]<const Format & F>() {
    if constexpr (F.is_float()) {
      return kernels.of(F);
    } else if constexpr (F.is_uniform()) {
      return uniform_kernels<F.low.bits>(kernels.of(F));
    } else {
      return block_kernels<F>(kernels.of(F));
    }
  });
  if constexpr (kShortsBeatFloats) {
    // Rounding both rows, and dithering K's, moves their product by this many steps.
    constexpr float kNoise = 0.58F * kRowLength;
    kernels.keys_int16 = {{"int16", 2, unpack_keys_int16},
                          quantize_query<ShortDots>,
                          score_tile<ShortDots>,
                          kRowLength,
                          0,
                          kNoise};
    kernels.values_int16 = {{"int16", 2, unpack_values_int16, {.limit = kShortLimit}},
                            softmax<kCoarseExp>,
                            accumulate_tile<ShortDots>};
  }
  return kernels;
}

}  // namespace
}  // namespace kvattn::cpu
