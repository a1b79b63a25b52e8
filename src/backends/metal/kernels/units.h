// The decoder for a unit: kUnit neighbouring values of a row. Fetching its bytes is apart from
// unpacking them, so that other work can run in between. A Format is made of function constants,
// so a pipeline keeps only its own branch of each function here.

namespace msl {

constant constexpr int kUnit = 8;

// A unit as it was fetched. All zeros decodes to zeros in every format.
struct Raw {
  uint words[kUnit];
};
// Of a block format: the low bits take two words.
enum RawWord { kLowWord = 0, kScaleWord = 2, kMinimumWord, kHighWord };

struct Floats {
  float values[kUnit];
};

METAL_FUNC bool is_float(Format format) { return format.block_values == 1; }

// Zeros beyond the row's `size`. A row that `is_aligned` starts at a multiple of 16.
METAL_FUNC Raw fetch_floats(int format, const device uchar* row, int unit, int size,
                            bool is_aligned) {
  const int words = format == kF32 ? 8 : 4;
  const device uchar* from = row + long(unit) * words * 4;
  const int shorts = size % kUnit == 0 ? 2 * words : least(size - unit * kUnit, 8) * words / 4;
  Raw raw = {};
  KVATTN_UNROLL
  for (int first = 0; first < kUnit; first += 4) {
    if (first >= words) continue;
    uint4 four = {};
    if (shorts < 2 * words) {
      KVATTN_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (2 * first + i < shorts)
          four[i / 2] |= uint(load<ushort>(from + 4 * first + 2 * i)) << i % 2 * 16;
      }
    } else if (is_aligned) {
      four = load<uint4>(from + 4 * first);
    } else {
      const uint2 low = load_two_words(from + 4 * first);
      const uint2 high = load_two_words(from + 4 * first + 8);
      four = uint4{low[0], low[1], high[0], high[1]};
    }
    KVATTN_UNROLL
    for (int i = 0; i < 4; ++i) raw.words[first + i] = four[i];
  }
  return raw;
}

// Zeros beyond the row's `size`.
METAL_FUNC Raw fetch_minifloats(const device uchar* row, int unit, int size) {
  const device uchar* from = row + long(unit) * kUnit;
  const int count = size - unit * kUnit;
  Raw raw = {};
  if (size % kUnit == 0 || count >= kUnit) {
    const uint2 two = load_two_words(from);
    raw.words[0] = two[0];
    raw.words[1] = two[1];
    return raw;
  }
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; ++i) {
    if (i < count) raw.words[i / 4] |= uint(load<uchar>(from + i)) << i % 4 * 8;
  }
  return raw;
}

// A unit has as many bytes as a code has bits. Each low word gets four of its codes.
METAL_FUNC Raw fetch_uniform(Format format, const device uchar* row, int unit) {
  const int bits = format.low.bits;
  const device uchar* low = row + format.low.offset + (unit * bits & ~1);
  ulong all = bits == 2 ? uint(load<ushort>(low)) : load_word(low);
  if (bits == 5) all |= ulong(load<ushort>(low + 4)) << 32;
  all >>= (unit * bits & 1) * 8;
  Raw raw = {};
  raw.words[kLowWord] = uint(all);
  raw.words[kLowWord + 1] = uint(all >> 4 * bits);
  raw.words[kScaleWord] = load<ushort>(row);
  return raw;
}

METAL_FUNC Raw fetch_codes(Format format, const device uchar* row, int unit) {
  if (format.encoding == kUniform) return fetch_uniform(format, row, unit);
  const uint units = format.block_values / kUnit;
  const device uchar* block = row + uint(unit) / units * format.block_bytes;
  const uint within = uint(unit) % units;
  const device uchar* low =
      block + format.low.offset +
      (format.low.split_halves != 0 ? within % 2 * 8 : within * format.low.bits);
  Raw raw = {};
  if (format.low.bits == 8 || format.low.split_halves != 0) {
    const uint2 two = load_two_words(low);
    raw.words[kLowWord] = two[0];
    raw.words[kLowWord + 1] = two[1];
  } else {
    raw.words[kLowWord] = format.low.bits == 4 ? load_word(low) : uint(load<ushort>(low));
  }
  raw.words[kScaleWord] = load<ushort>(block);
  if (format.minimum_offset != 0)
    raw.words[kMinimumWord] = load<ushort>(block + format.minimum_offset);
  if (format.high.bits != 0)
    raw.words[kHighWord] = load<uchar>(block + format.high.offset + within);
  return raw;
}

METAL_FUNC float float_in(int format, Raw raw, int i) {
  if (format == kF32) return as_type<float>(raw.words[i]);
  const uint pair = raw.words[i / 2];
  if (format == kF16) return float(as_type<half2>(pair)[i % 2]);
  return as_type<float>(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
}

// Four codes, one to a byte: those of values 4 * part and on.
METAL_FUNC uint codes_in(Format format, Raw raw, int unit, int part) {
  uint codes = raw.words[kLowWord + part];
  if (format.low.split_halves != 0) {
    codes = codes >> (unit & 2) * 2 & 0x0F0F0F0F;
  } else if (format.low.bits == 4) {
    const uint own = raw.words[kLowWord] >> 16 * part & 0xFFFF;
    const uint pairs = (own | own << 8) & 0x00FF00FF;
    codes = (pairs | pairs << 4) & 0x0F0F0F0F;
  } else if (format.low.bits == 2) {
    const uint pairs = (raw.words[kLowWord] >> 8 * part & 0xFF) * 0x1001;
    codes = (pairs | pairs << 6) & 0x03030303;
  }
  if (format.high.bits == 0) return codes;
  // The product puts bit j of the four at bit 8j, with no carries.
  return codes | ((raw.words[kHighWord] >> 4 * part & 0xF) * 0x00204081 & 0x01010101)
                     << format.low.bits;
}

// Gives value + offset. A block format adds the offset before it rounds.
METAL_FUNC Floats unpack(Format format, Raw raw, int unit, const threadgroup float* levels,
                         Floats offsets) {
  const float scale = from_half_bits(raw.words[kScaleWord]);
  Floats result;
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; ++i) {
    if (is_float(format)) {
      result.values[i] = format.encoding == kMinifloat
                             ? from_minifloat(format, as_type<uchar4>(raw.words[i / 4])[i % 4])
                             : float_in(format.id, raw, i);
      continue;
    }
    if (format.encoding == kUniform) {
      const int top = (1 << format.low.bits) - 1;
      const int own = int(raw.words[kLowWord + i / 4] >> i % 4 * format.low.bits & top);
      result.values[i] = fma(float(2 * own - top), scale, offsets.values[i]);
      continue;
    }
    const uint codes = codes_in(format, raw, unit, i / 4);
    const uchar code = as_type<uchar4>(codes)[i % 4];
    const float steps = format.level_count != 0         ? levels[code]
                        : format.encoding == kMagnitude ? float(as_type<char4>(codes)[i % 4])
                                                        : float(code - format.zero);
    float offset = offsets.values[i];
    if (format.minimum_offset != 0) offset += from_half_bits(raw.words[kMinimumWord]);
    result.values[i] = fma(steps, scale, offset);
  }
  return result;
}

// Whether f16 holds a unit to 11 bits, and the difference of two such values too. Whole steps of
// an f16 scale lose nothing among the subnormals, but a turbo format's levels would.
METAL_FUNC bool fits_halves(Format format, Raw raw) {
  if (is_float(format)) return true;
  const float scale = fabs(from_half_bits(raw.words[kScaleWord]));
  if (format.encoding == kRotated) return scale == 0 || (scale >= 1.0F / 4096 && isfinite(scale));
  const float steps = format.level_count != 0 ? 128 : 1 << (format.low.bits + format.high.bits);
  return fma(scale, steps, fabs(from_half_bits(raw.words[kMinimumWord]))) <= 32000;
}

}  // namespace msl
