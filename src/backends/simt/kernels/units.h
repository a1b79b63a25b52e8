// Decoders for a unit: kUnit neighbouring values of a row. Fetching its bytes is apart from
// unpacking them, so that other work can run in between. All follow from formats/format.h.
#pragma once

#include "backends/simt/kernels/basics.h"

namespace kvattn::simt {
namespace {

// A unit as it was fetched. All zeros decodes to zeros in every format.
using Raw = std::array<Word, kUnit>;
using Halves = Words<kUnit / 2>;
using Floats = std::array<float, kUnit>;

KVATTN_DEVICE Word both_halves(float value) { return pack_halves(value, value); }
KVATTN_DEVICE Word low_shorts(Word a, Word b) { return pick_bytes<0, 1, 4, 5>(a, b); }
KVATTN_DEVICE Word high_shorts(Word a, Word b) { return pick_bytes<2, 3, 6, 7>(a, b); }

KVATTN_DEVICE Floats widened(const Halves& halves) {
  Floats values;
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; ++i)
    values[i] = i % 2 == 0 ? low_half(halves[i / 2]) : high_half(halves[i / 2]);
  return values;
}

KVATTN_DEVICE Halves narrowed(const Floats& values, float factor) {
  Halves halves;
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; i += 2)
    halves[i / 2] = pack_halves(values[i] * factor, values[i + 1] * factor);
  return halves;
}

KVATTN_DEVICE Halves narrowed(Floats values, float factor, const Halves& offsets) {
  const Floats wide_offsets = widened(offsets);
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; ++i) values[i] = mul_add(values[i], factor, wide_offsets[i]);
  return narrowed(values, 1);
}

KVATTN_DEVICE Halves scaled(Halves halves, Word factors, const Halves& offsets) {
  KVATTN_UNROLL
  for (int i = 0; i < kUnit / 2; ++i) halves[i] = mul_add_halves(halves[i], factors, offsets[i]);
  return halves;
}

// ---- Fetching. There are only four ways, which keeps the code small. ----

template <int ValueBytes>
struct FloatBytes {
  static constexpr int kWords = ValueBytes * kUnit / 4;

  // Zeros beyond the row's `size`.
  static KVATTN_DEVICE Raw fetch(const std::byte* row, int unit, int size) {
    const std::byte* from = row + size_t{4} * kWords * static_cast<unsigned>(unit);
    const int count = size - kUnit * unit;
    Raw raw{};
    if (count >= kUnit && (!kLoadsNeedAlignment || misalignment(from, 16) == 0)) {
      KVATTN_UNROLL
      for (int first = 0; first < kWords; first += 4) {
        const Words<4> words = kLoadsNeedAlignment ? load<Words<4>>(from + 4 * first)
                                                   : load_words<4>(from + 4 * first);
        KVATTN_UNROLL
        for (int i = 0; i < 4; ++i) raw[first + i] = words[i];
      }
      return raw;
    }
    // Registers cannot be indexed, so each piece is shifted in from below.
    KVATTN_ROLLED
    for (int piece = least(count, kUnit) * kWords / 4 - 1; piece >= 0; --piece) {
      KVATTN_UNROLL
      for (int i = kWords - 1; i > 0; --i) raw[i] = raw[i] << 16 | raw[i - 1] >> 16;
      raw[0] = raw[0] << 16 | load<Half>(from + 2 * piece);
    }
    return raw;
  }

  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    return fetch(row, unit, cache.size);
  }
};

struct MinifloatBytes {
  static constexpr int kWords = kUnit / 4;

  // Zeros beyond the row's end.
  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    const std::byte* from = row + kUnit * static_cast<size_t>(static_cast<unsigned>(unit));
    const int count = cache.size - kUnit * unit;
    Words<kWords> words{};
    if (count >= kUnit) {
      words = load_words<kWords>(from);
    } else {
      KVATTN_ROLLED
      for (int byte = count - 1; byte >= 0; --byte)
        words = {{words[0] << 8 | load<uint8_t>(from + byte), words[1] << 8 | words[0] >> 24}};
    }
    return {words[0], words[1]};
  }
};

struct BlockBytes {
  static constexpr int kWords = 4;
  enum Slot { kLow = 0, kHeader = 2, kHigh };  // the header is the scale, then any minimum

  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    const BlockShape& shape = cache.block;
    // Unsigned offsets, which take the fewest instructions to add to an address.
    const unsigned block = (unit >> shape.unit_bits) * shape.bytes;
    const unsigned within = unit & ((1 << shape.unit_bits) - 1);
    const Words<2> low =
        load_words<2>(row + (block + shape.low + (within * shape.low_step & shape.low_mask)));
    return {low[0], low[1], load_words<1>(row + block)[0],
            load<uint8_t>(row + (block + shape.high + within))};
  }
};

// Calls use(bytes) with the way to fetch a format.
template <class Use>
KVATTN_DEVICE void with_bytes_of(const BlockShape& block, Use use) {
  if (block.bytes > 4) {
    use(BlockBytes{});
  } else if (block.bytes == 4) {
    use(FloatBytes<4>{});
  } else if (block.bytes == 2) {
    use(FloatBytes<2>{});
  } else {
    use(MinifloatBytes{});
  }
}

// ---- Unpacking ----
//
// - peak_bits gives the bits of an f32 that no value exceeds, and that is finite only if all are.
// - to_floats gives the values.
// - to_halves gives value * factor + offset, rounded once unless kRoundsTwice.

template <int Id>
struct FloatUnits : FloatBytes<Id == KVA_FORMAT_F32 ? 4 : 2> {
  static constexpr bool kRoundsTwice = false;

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) {
    Word peak = 0;
    KVATTN_UNROLL
    for (int i = 0; i < FloatUnits::kWords; ++i) {
      peak = Id == KVA_FORMAT_F32 ? greatest(peak, raw[i] & 0x7FFFFFFF)
                                  : max_shorts(peak, raw[i] & 0x7FFF7FFF);
    }
    if constexpr (Id == KVA_FORMAT_F32) return peak;
    peak = greatest(peak >> 16, peak & 0xFFFF);
    return Id == KVA_FORMAT_F16 ? std::bit_cast<Word>(low_half(peak)) : peak << 16;
  }

  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int /*unit*/ = 0) {
    Floats values;
    KVATTN_UNROLL
    for (int i = 0; i < kUnit; ++i) {
      const Word pair = raw[i / 2];
      values[i] = Id == KVA_FORMAT_F32 ? std::bit_cast<float>(raw[i])
                  : Id == KVA_FORMAT_F16
                      ? (i % 2 == 0 ? low_half(pair) : high_half(pair))
                      : std::bit_cast<float>(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    }
    return values;
  }

  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int /*unit*/, float factor,
                                        const Halves& offsets) {
    if constexpr (Id == KVA_FORMAT_F16) {
      return scaled({{raw[0], raw[1], raw[2], raw[3]}}, both_halves(factor), offsets);
    } else {
      return narrowed(to_floats(raw), factor, offsets);
    }
  }
};

// Every minifloat is an f16 too, so a unit is widened to that first.
template <int Id>
class MinifloatUnits : public MinifloatBytes {
  using Wide = FloatUnits<KVA_FORMAT_F16>;
  static constexpr int kFractionBits = kFormats[Id - 1]->minifloat().fraction_bits;
  static constexpr int kBias = kFormats[Id - 1]->minifloat().bias;

 public:
  static constexpr bool kRoundsTwice = false;

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) { return Wide::peak_bits(widen(raw)); }
  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int /*unit*/) {
    return Wide::to_floats(widen(raw));
  }
  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int unit, float factor,
                                        const Halves& offsets) {
    return Wide::to_halves(widen(raw), unit, factor, offsets);
  }

 private:
  static KVATTN_DEVICE Raw widen(const Raw& raw) {
    constexpr Minifloat kMinifloat{kFractionBits, kBias};
    Raw halves{};
    KVATTN_UNROLL
    for (int i = 0; i < kUnit / 2; ++i) {
      const Word pair = i % 2 == 0 ? pick_bytes<0, 0, 1, 1>(raw[i / 2], 0)
                                   : pick_bytes<2, 2, 3, 3>(raw[i / 2], 0);
      halves[i] =
          mul_add_halves(kMinifloat.to_halves(pair), both_halves(kMinifloat.half_factor()), 0);
    }
    return halves;
  }
};

enum class LevelBits { f16, f32_low, f32_high };

// Byte `byte` of those 16 bits, for four of a format's levels from `first` on.
constexpr Word level_bytes(const Format& format, LevelBits part, int byte, int first) {
  Word bytes = 0;
  for (int i = 0; i < 4 && first + i < std::ssize(format.levels); ++i) {
    const float level = format.levels[first + i];
    const Word bits = part == LevelBits::f16
                          ? to_f16(level)
                          : std::bit_cast<Word>(level) >> (part == LevelBits::f32_high ? 16 : 0);
    bytes |= (bits >> 8 * byte & 0xFF) << 8 * i;
  }
  return bytes;
}

template <int Id>
class BlockUnits : public BlockBytes {
  // Device code can use only scalars from the host's constants.
  static constexpr Format kFormat = *kFormats[Id - 1];
  static constexpr int kLowBits = kFormat.low.bits, kHighBits = kFormat.high.bits;
  static constexpr bool kSplitHalves = kFormat.low.packing == Packing::split_halves;
  static constexpr bool kHasMinimum = kFormat.has_minimum();
  static constexpr int kLevelCount = kFormat.levels.size();
  static constexpr bool kSigned = kFormat.encoding == Encoding::magnitude;
  static constexpr int kZero = kSigned ? 128 : kFormat.zero;
  // At least 1, so that the scale itself is within the peak.
  static constexpr float kGreatestLevel = kLevelCount != 0 ? std::max(1.0F, -kFormat.levels[0])
                                          : kZero != 0     ? kZero
                                                           : 1 << kFormat.code_bits();
  template <LevelBits Part, int Byte, int First>
  static constexpr Word kLevelBytes = level_bytes(kFormat, Part, Byte, First);

 public:
  // A rotated format's levels are not whole, so f16 has them rounded.
  static constexpr bool kRoundsTwice = kHasMinimum || kFormat.encoding == Encoding::rotated;

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) {
    const float minimum = kHasMinimum ? magnitude(high_half(raw[kHeader])) : 0;
    return std::bit_cast<Word>(mul_add(magnitude(low_half(raw[kHeader])), kGreatestLevel, minimum));
  }

  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int unit) {
    Floats values;
    if constexpr (kLevelCount == 0) {
      values = widened(whole_levels(codes(raw, unit)));
    } else {
      const Halves low = look_up<LevelBits::f32_low>(codes(raw, unit));
      const Halves high = look_up<LevelBits::f32_high>(codes(raw, unit));
      KVATTN_UNROLL
      for (int i = 0; i < kUnit / 2; ++i) {
        values[2 * i] = std::bit_cast<float>(low_shorts(low[i], high[i]));
        values[2 * i + 1] = std::bit_cast<float>(high_shorts(low[i], high[i]));
      }
    }
    KVATTN_UNROLL
    for (int i = 0; i < kUnit; ++i) {
      values[i] *= low_half(raw[kHeader]);
      if constexpr (kHasMinimum) values[i] += high_half(raw[kHeader]);
    }
    return values;
  }

  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int unit, float factor,
                                        const Halves& offsets) {
    const Word factors = both_halves(factor);
    const Halves levels = kLevelCount == 0 ? whole_levels(codes(raw, unit))
                                           : look_up<LevelBits::f16>(codes(raw, unit));
    Halves halves =
        scaled(levels, mul_add_halves(low_shorts(raw[kHeader], raw[kHeader]), factors, 0), offsets);
    if constexpr (kHasMinimum) {
      const Word minimum = high_shorts(raw[kHeader], raw[kHeader]);
      KVATTN_UNROLL
      for (int i = 0; i < kUnit / 2; ++i) halves[i] = mul_add_halves(minimum, factors, halves[i]);
    }
    return halves;
  }

 private:
  // One to a byte, and never negative.
  static KVATTN_DEVICE Words<2> codes(const Raw& raw, int unit) {
    // With fewer than 8 bytes of its own, a unit was fetched with its neighbours'.
    const auto own = static_cast<Word>((uint64_t{raw[kLow + 1]} << 32 | raw[kLow]) >>
                                       (unit * kLowBits * 8 & 63));
    Words<2> bytes;
    KVATTN_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kLowBits == 8) {
        bytes[i] = raw[kLow + i] ^ (kSigned ? 0x80808080 : 0);
      } else if constexpr (kSplitHalves) {
        bytes[i] = raw[kLow + i] >> (unit & 2) * 2 & 0x0F0F0F0F;
      } else if constexpr (kLowBits == 4) {
        bytes[i] = (i == 0 ? pick_bytes<0, 4, 1, 5>(own, own >> 4)
                           : pick_bytes<2, 6, 3, 7>(own, own >> 4)) &
                   0x0F0F0F0F;
      } else {
        const Word twice = (own >> 8 * i & 0xFF) * 0x1001;
        bytes[i] = (twice | twice << 6) & 0x03030303;
      }
      // The product puts bit j of the four at bit 8j, with no carries.
      if constexpr (kHighBits != 0)
        bytes[i] |= ((raw[kHigh] >> 4 * i & 0xF) * 0x00204081 & 0x01010101) << kLowBits;
    }
    return bytes;
  }

  static KVATTN_DEVICE Halves joined(const Words<2>& low, const Words<2>& high) {
    return {{pick_bytes<0, 4, 1, 5>(low[0], high[0]), pick_bytes<2, 6, 3, 7>(low[0], high[0]),
             pick_bytes<0, 4, 1, 5>(low[1], high[1]), pick_bytes<2, 6, 3, 7>(low[1], high[1])}};
  }

  // An f16 whose high byte is 0x64 is 1,024 plus its low byte.
  static KVATTN_DEVICE Halves whole_levels(const Words<2>& codes) {
    constexpr Word kMinusZero = (0xE400U + kZero) * 0x10001;
    Halves levels = joined(codes, {{0x64646464, 0x64646464}});
    KVATTN_UNROLL
    for (int i = 0; i < kUnit / 2; ++i) levels[i] = add_halves(levels[i], kMinusZero);
    return levels;
  }

  template <LevelBits Part, int Byte>
  static KVATTN_DEVICE Word look_up_plane(Word codes) {
    const Word indices = kLevelCount > 8 ? codes & 0x07070707 : codes;
    const Word lower =
        look_up_bytes(kLevelBytes<Part, Byte, 0>, kLevelBytes<Part, Byte, 4>, indices);
    if (kLevelCount <= 8) return lower;
    const Word upper =
        look_up_bytes(kLevelBytes<Part, Byte, 8>, kLevelBytes<Part, Byte, 12>, indices);
    return look_up_bytes(lower, upper, (codes >> 1 & 0x04040404) | 0x03020100);
  }

  template <LevelBits Part>
  static KVATTN_DEVICE Halves look_up(const Words<2>& codes) {
    return joined({{look_up_plane<Part, 0>(codes[0]), look_up_plane<Part, 0>(codes[1])}},
                  {{look_up_plane<Part, 1>(codes[0]), look_up_plane<Part, 1>(codes[1])}});
  }
};

template <int Id>
inline constexpr int kBlockBytes = kFormats[Id - 1]->block_bytes();
template <int Id>
using Units =
    std::conditional_t<kBlockBytes<Id> == 1, MinifloatUnits<Id>,
                       std::conditional_t<(kBlockBytes<Id> <= 4), FloatUnits<Id>, BlockUnits<Id>>>;

// For f32, f16 or bf16, as is known only at run time. Zeros beyond the row's end.
KVATTN_DEVICE Floats load_floats(kva_format format, const std::byte* row, int unit, int size) {
  Floats values;
  with_float_format(format, [&]<int Id>(Constant<Id>) KVATTN_LAMBDA {
    values = FloatUnits<Id>::to_floats(FloatUnits<Id>::fetch(row, unit, size));
  });
  return values;
}

}  // namespace
}  // namespace kvattn::simt
