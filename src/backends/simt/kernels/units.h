// Decoders for a unit: kUnit neighbouring values of a row. Fetching its bytes is apart from
// unpacking them, so that other work can run in between. All follow from formats/format.h.
//
// - staged fetches a unit from a row that kernels/staging.h has prepared.
// - peak_bits gives the bits of an f32 that no value exceeds, and that is finite only if all are.
// - to_floats gives the values.
// - to_halves gives value * factor + offset, rounded once unless kRoundsTwice.
#pragma once

#include "backends/simt/kernels/halves.h"
#include "backends/simt/kernels/unit_bytes.h"

namespace kvattn::simt {
namespace {

template <int Count>
KVATTN_DEVICE Raw load_aligned(const std::byte* row, int unit) {
  const auto words = load<Words<Count>>(row + 4 * Count * unit);
  Raw raw{};
  KVATTN_UNROLL
  for (int i = 0; i < Count; ++i) raw[i] = words[i];
  return raw;
}

template <int Id>
struct FloatUnits : FloatBytes<Id == KVA_FORMAT_F32 ? 4 : 2> {
  static constexpr bool kRoundsTwice = false;
  static constexpr int kBlockUnits = 1;

  static KVATTN_DEVICE Raw staged(const std::byte* row, int unit) {
    return load_aligned<FloatUnits::kWords>(row, unit);
  }

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) {
    if constexpr (Id == KVA_FORMAT_F32) {
      Word peak = 0;
      KVATTN_UNROLL
      for (const Word bits : raw) peak = greatest(peak, bits & 0x7FFFFFFF);
      return peak;
    } else {
      constexpr bool kIsBf16 = Id == KVA_FORMAT_BF16;
      const Word pair = max_magnitudes<kIsBf16>(max_magnitudes<kIsBf16>(raw[0], raw[1]),
                                                max_magnitudes<kIsBf16>(raw[2], raw[3]));
      const Word peak = greatest(pair >> 16, pair & 0xFFFF);
      return kIsBf16 ? peak << 16 : std::bit_cast<Word>(low_half(peak));
    }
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

  static KVATTN_DEVICE Halves halves(const Raw& raw) requires(Id == KVA_FORMAT_F16) {
    return {{raw[0], raw[1], raw[2], raw[3]}};
  }

  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int /*unit*/, float factor,
                                        const Halves& offsets) {
    if constexpr (Id == KVA_FORMAT_F16) {
      return scaled(halves(raw), both_halves(factor), offsets);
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
  static constexpr int kBlockUnits = 1;

  static KVATTN_DEVICE Raw staged(const std::byte* row, int unit) {
    return load_aligned<kWords>(row, unit);
  }

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) { return Wide::peak_bits(widen(raw)); }
  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int /*unit*/) {
    return Wide::to_floats(widen(raw));
  }
  static KVATTN_DEVICE Halves halves(const Raw& raw) { return Wide::halves(widen(raw)); }
  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int unit, float factor,
                                        const Halves& offsets) {
    return Wide::to_halves(widen(raw), unit, factor, offsets);
  }

 private:
  static KVATTN_DEVICE Raw widen(const Raw& raw) {
    constexpr Minifloat kMinifloat{kFractionBits, kBias};
    Raw wide{};
    KVATTN_UNROLL
    for (int i = 0; i < kUnit / 2; ++i) {
      const Word pair = i % 2 == 0 ? pick_bytes<0, 0, 1, 1>(raw[i / 2], 0)
                                   : pick_bytes<2, 2, 3, 3>(raw[i / 2], 0);
      wide[i] =
          mul_add_halves(kMinifloat.to_halves(pair), both_halves(kMinifloat.half_factor()), 0);
    }
    return wide;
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
  static constexpr int kBytes = kFormat.block_bytes();
  static constexpr int kLowOffset = kFormat.low.offset, kHighOffset = kFormat.high.offset;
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
  static constexpr bool kHasMinimum = kFormat.has_minimum();
  // A rotated format's levels are not whole, so f16 has them rounded.
  static constexpr bool kRoundsLevels = kFormat.encoding == Encoding::rotated;
  static constexpr bool kRoundsTwice = kHasMinimum || kRoundsLevels;
  static constexpr int kBlockUnits = kFormat.block_values / kUnit;

  // Only the bytes that this unit needs, with offsets that the compiler can fold.
  static KVATTN_DEVICE Raw staged(const std::byte* row, int unit) {
    const std::byte* block = row + (unit >> std::countr_zero<unsigned>(kBlockUnits)) * kBytes;
    const int within = unit & (kBlockUnits - 1);
    const std::byte* low = block + kLowOffset + (kSplitHalves ? (unit & 1) * 8 : within * kLowBits);
    Raw raw{};
    if constexpr (kLowBits == 8 || kSplitHalves) {
      raw[kLow] = load_words<1>(low)[0];
      raw[kLow + 1] = load_words<1>(low + 4)[0];
    } else {
      // Repeated, since low_nibbles() looks where a fetch of 8 bytes would have them.
      raw[kLow] = raw[kLow + 1] =
          kLowBits == 4 ? load_words<1>(low)[0] : load<Half>(low) * 0x10001U;
    }
    raw[kHeader] = kHasMinimum ? load_words<1>(block)[0] : load<Half>(block);
    if constexpr (kHighBits != 0) raw[kHigh] = load<uint8_t>(block + kHighOffset + within);
    return raw;
  }

  // Where two values share a byte, a unit needs half of each of eight. These four bytes have values
  // 4 * quarter to 4 * quarter + 3 of a block, and those 16 later, and decode as its first unit.
  static constexpr bool kHasQuarters = kSplitHalves;
  static KVATTN_DEVICE Raw staged_quarter(const std::byte* row, int run, int quarter) {
    Raw raw = staged(row, 4 * run);
    raw[kLow] = load_words<1>(row + run * kBytes + kLowOffset + 4 * quarter)[0];
    raw[kLow + 1] = raw[kLow] >> 4;
    if constexpr (kHighBits != 0) {
      const Word bits = load_words<1>(row + run * kBytes + kHighOffset)[0] >> 4 * quarter;
      raw[kHigh] = (bits & 0xF) | (bits >> 12 & 0xF0);
    }
    return raw;
  }

  // As transposed() below. Bytes are fewer than f16 values, so they change places first.
  static constexpr bool kTransposesBytes = kHighBits == 0 && (kLowBits == 8 || kSplitHalves);
  static KVATTN_DEVICE Words<kUnit> transposed(const std::byte* a, const std::byte* b, int unit,
                                               float factor) {
    const Word factors = both_halves(factor);
    const Word first = staged(a, unit)[kHeader];
    const Word second = staged(b, unit)[kHeader];
    const Word scales = mul_add_halves(low_shorts(first, second), factors, 0);
    const int low = unit / kBlockUnits * kBytes + kLowOffset + (unit & (kSplitHalves ? 1 : 3)) * 8;
    Words<kUnit> pairs;
    KVATTN_UNROLL
    for (int half = 0; half < kUnit; half += 4) {
      Raw raw{};
      KVATTN_UNROLL
      for (int i = 0; i < 2; ++i) {
        raw[kLow + i] = pick_bytes<0, 4, 1, 5>(load<Half>(a + low + half + 2 * i),
                                               load<Half>(b + low + half + 2 * i));
      }
      const Halves values = scaled(levels(raw, unit), scales, {});
      KVATTN_UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs[half + i] = kHasMinimum
                              ? mul_add_halves(high_shorts(first, second), factors, values[i])
                              : values[i];
      }
    }
    return pairs;
  }

  static KVATTN_DEVICE float scale(const Raw& raw) { return low_half(raw[kHeader]); }
  // In both halves.
  static KVATTN_DEVICE Word minimum(const Raw& raw) {
    return high_shorts(raw[kHeader], raw[kHeader]);
  }
  static KVATTN_DEVICE Halves levels(const Raw& raw, int unit) {
    return kLevelCount == 0 ? whole_levels(codes(raw, unit))
                            : look_up<LevelBits::f16>(nibbles(raw, unit));
  }

  static KVATTN_DEVICE Word peak_bits(const Raw& raw) {
    const float offset = kHasMinimum ? magnitude(high_half(raw[kHeader])) : 0;
    return std::bit_cast<Word>(mul_add(magnitude(scale(raw)), kGreatestLevel, offset));
  }

  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int unit) {
    Floats values;
    if constexpr (kLevelCount == 0) {
      values = widened(whole_levels(codes(raw, unit)));
    } else {
      const Halves low = look_up<LevelBits::f32_low>(nibbles(raw, unit));
      const Halves high = look_up<LevelBits::f32_high>(nibbles(raw, unit));
      KVATTN_UNROLL
      for (int i = 0; i < kUnit / 2; ++i) {
        values[2 * i] = std::bit_cast<float>(low_shorts(low[i], high[i]));
        values[2 * i + 1] = std::bit_cast<float>(high_shorts(low[i], high[i]));
      }
    }
    KVATTN_UNROLL
    for (int i = 0; i < kUnit; ++i) {
      values[i] *= scale(raw);
      if constexpr (kHasMinimum) values[i] += high_half(raw[kHeader]);
    }
    return values;
  }

  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int unit, float factor,
                                        const Halves& offsets) {
    const Word factors = both_halves(factor);
    const Word scales = mul_add_halves(low_shorts(raw[kHeader], raw[kHeader]), factors, 0);
    Halves halves = scaled(levels(raw, unit), scales, offsets);
    if constexpr (kHasMinimum) {
      KVATTN_UNROLL
      for (Word& pair : halves) pair = mul_add_halves(minimum(raw), factors, pair);
    }
    return halves;
  }

 private:
  // One to a byte, and never negative.
  static KVATTN_DEVICE Words<2> codes(const Raw& raw, int unit) {
    Words<2> bytes;
    KVATTN_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kLowBits == 8) {
        bytes[i] = raw[kLow + i] ^ (kSigned ? 0x80808080 : 0);
      } else if constexpr (kSplitHalves) {
        bytes[i] = raw[kLow + i] >> (unit & 2) * 2 & 0x0F0F0F0F;
      } else {
        const Word all = low_nibbles(raw, unit);
        bytes[i] = (i == 0 ? pick_bytes<0, 4, 1, 5>(all, all >> 4)
                           : pick_bytes<2, 6, 3, 7>(all, all >> 4)) &
                   0x0F0F0F0F;
      }
      // The product puts bit j of the four at bit 8j, with no carries.
      if constexpr (kHighBits != 0)
        bytes[i] |= ((raw[kHigh] >> 4 * i & 0xF) * 0x00204081 & 0x01010101) << kLowBits;
    }
    return bytes;
  }

  // The eight codes of a format with levels.
  static KVATTN_DEVICE Word nibbles(const Raw& raw, int unit) {
    if constexpr (kSplitHalves) {
      const Words<2> bytes = codes(raw, unit);
      return pick_bytes<0, 2, 4, 6>(bytes[0] | bytes[0] >> 4, bytes[1] | bytes[1] >> 4);
    } else if constexpr (kHighBits == 0) {
      return low_nibbles(raw, unit);
    } else {
      // The products spread the 8 bits apart by fours, by twos and then singly, with no carries.
      const Word pairs = (raw[kHigh] * 0x1001 & 0x000F000F) * 0x41 & 0x03030303;
      return low_nibbles(raw, unit) | (pairs * (9 << kLowBits) & 0x11111111 << kLowBits);
    }
  }

  static KVATTN_DEVICE Word low_nibbles(const Raw& raw, int unit) {
    // With fewer than 8 bytes of its own, a unit was fetched with its neighbours'.
    const auto own = static_cast<Word>((uint64_t{raw[kLow + 1]} << 32 | raw[kLow]) >>
                                       (unit * kLowBits * 8 & 63));
    if constexpr (kLowBits == 4) return own;
    const Word quads = pick_bytes<0, 4, 1, 5>(own, own >> 4) & 0x0F0F0F0F;
    return (quads | quads << 2) & 0x33333333;
  }

  static KVATTN_DEVICE Halves joined(const Words<2>& low, const Words<2>& high) {
    return {{pick_bytes<0, 4, 1, 5>(low[0], high[0]), pick_bytes<2, 6, 3, 7>(low[0], high[0]),
             pick_bytes<0, 4, 1, 5>(low[1], high[1]), pick_bytes<2, 6, 3, 7>(low[1], high[1])}};
  }

  // An f16 whose high byte is 0x64 is 1,024 plus its low byte.
  static KVATTN_DEVICE Halves whole_levels(const Words<2>& codes) {
    constexpr Word kMinusZero = (0xE400U + kZero) * 0x10001;
    Halves halves = joined(codes, {{0x64646464, 0x64646464}});
    KVATTN_UNROLL
    for (Word& pair : halves) pair = add_halves(pair, kMinusZero);
    return halves;
  }

  template <LevelBits Part, int Byte>
  static KVATTN_DEVICE Words<2> look_up_plane(Word codes) {
    const Words<2> indices = to_indices(kLevelCount > 8 ? codes & 0x77777777 : codes);
    const Words<2> choices = to_indices((codes >> 1 & 0x44444444) | 0x32103210);
    Words<2> bytes;
    KVATTN_UNROLL
    for (int i = 0; i < 2; ++i) {
      bytes[i] = look_up_bytes(kLevelBytes<Part, Byte, 0>, kLevelBytes<Part, Byte, 4>, indices[i]);
      if constexpr (kLevelCount > 8) {
        const Word upper =
            look_up_bytes(kLevelBytes<Part, Byte, 8>, kLevelBytes<Part, Byte, 12>, indices[i]);
        bytes[i] = look_up_bytes(bytes[i], upper, choices[i]);
      }
    }
    return bytes;
  }

  template <LevelBits Part>
  static KVATTN_DEVICE Halves look_up(Word codes) {
    return joined(look_up_plane<Part, 0>(codes), look_up_plane<Part, 1>(codes));
  }
};

// A unit has as many bytes as a code has bits. It is fetched from the even address at or before it.
template <int Id>
class UniformUnits : public BlockBytes {
  static constexpr int kBits = kFormats[Id - 1]->low.bits;
  static constexpr int kOffset = kFormats[Id - 1]->low.offset;
  static constexpr int kTop = (1 << kBits) - 1;

 public:
  static constexpr bool kHasMinimum = false, kRoundsLevels = false, kRoundsTwice = false;
  static constexpr int kBlockUnits = kRun / kUnit;  // which share a scale, as all of a row's do

  static KVATTN_DEVICE Raw staged(const std::byte* row, int unit) {
    const std::byte* low = row + kOffset + (unit * kBits & ~1);
    Raw raw{};
    raw[kLow] = kBits == 2 ? load<Half>(low) : load_words<1>(low)[0];
    if constexpr (kBits == 5) raw[kLow + 1] = load<Half>(low + 4);
    raw[kHeader] = load<Half>(row);
    return raw;
  }

  static KVATTN_DEVICE float scale(const Raw& raw) { return low_half(raw[kHeader]); }
  static KVATTN_DEVICE Word peak_bits(const Raw& raw) {
    return std::bit_cast<Word>(magnitude(scale(raw)) * kTop);
  }

  // An f16 of 0x6400 + n is 1,024 + n.
  static KVATTN_DEVICE Halves levels(const Raw& raw, int unit) {
    const uint64_t all = (uint64_t{raw[kLow + 1]} << 32 | raw[kLow]) >> (unit * kBits & 1) * 8;
    Halves halves;
    KVATTN_UNROLL
    for (int i = 0; i < kUnit / 2; ++i) {
      const auto pair = static_cast<Word>(all >> 2 * kBits * i);
      const Word doubled = (pair << 1 & 2 * kTop) | (pair << (17 - kBits) & 2 * kTop << 16);
      halves[i] = add_halves(doubled | 0x64006400, (0xE400U + kTop) * 0x10001);
    }
    return halves;
  }

  static KVATTN_DEVICE Floats to_floats(const Raw& raw, int unit) {
    Floats values = widened(levels(raw, unit));
    KVATTN_UNROLL
    for (float& value : values) value *= scale(raw);
    return values;
  }

  static KVATTN_DEVICE Halves to_halves(const Raw& raw, int unit, float factor,
                                        const Halves& offsets) {
    const Word scales =
        mul_add_halves(low_shorts(raw[kHeader], raw[kHeader]), both_halves(factor), 0);
    return scaled(levels(raw, unit), scales, offsets);
  }
};

template <int Id>
inline constexpr int kBlockBytes = kFormats[Id - 1]->block_bytes();
template <int Id>
using Units = std::conditional_t<
    (Id > kTensorFormats), UniformUnits<Id>,
    std::conditional_t<kBlockBytes<Id> == 1, MinifloatUnits<Id>,
                       std::conditional_t<(kBlockBytes<Id> <= 4), FloatUnits<Id>, BlockUnits<Id>>>>;

// A unit of two staged rows, times `factor`. Each word has a value of the first, and the same of
// the second.
template <class Decoder>
KVATTN_DEVICE Words<kUnit> transposed(const std::byte* a, const std::byte* b, int unit,
                                      float factor) {
  if constexpr (requires { requires Decoder::kTransposesBytes; }) {
    return Decoder::transposed(a, b, unit, factor);
  } else {
    const Halves first = Decoder::to_halves(Decoder::staged(a, unit), unit, factor, {});
    const Halves second = Decoder::to_halves(Decoder::staged(b, unit), unit, factor, {});
    Words<kUnit> pairs;
    KVATTN_UNROLL
    for (int i = 0; i < kUnit / 2; ++i) {
      pairs[2 * i] = low_shorts(first[i], second[i]);
      pairs[2 * i + 1] = high_shorts(first[i], second[i]);
    }
    return pairs;
  }
}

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
