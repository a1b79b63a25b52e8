// Decoders for a unit: kUnit neighbouring values of a row. Fetching its bytes is apart from
// unpacking them, so that other work can run in between. Once a cache's format is specialized, the
// driver drops every branch here but one.

#define Unit mat2x4

// A unit as it was loaded, since any arithmetic would wait for the load. All zeros decodes to zeros
// in every format. Of a block, `first` has up to three words with the low bits, and how many bytes
// come before those; `second` has the scale, any minimum and any high bits. Minifloats lie as those
// low bits do.
struct Raw {
  uvec4 first, second;
};
const Raw kNothing = Raw(uvec4(0), uvec4(0));

// K or V.
struct Side {
  Format format;
  int size;
  int first_level;  // in `levels`
};

shared float levels[32];

// ---- Fetching ----

// Zeros beyond the row's `size`. If `is_whole`, the unit has no such part, and is aligned.
Raw fetch_floats(int format, Address row, int unit, int size, bool is_whole) {
  const int shorts = format == kF32 ? 2 : 1;
  const Address from = row + Address(uint(2 * shorts * kUnit) * uint(unit));
  Raw raw = kNothing;
  if (is_whole || (kUnit * unit + kUnit <= size && is_aligned(from, 16))) {
    raw.first = load_words(from);
    if (format == kF32) raw.second = load_words(from + 16);
    return raw;
  }
  // Registers cannot be indexed, so each piece is shifted in from below. Counting in a mask keeps
  // the loop rolled under NVIDIA's compiler, which ignores the attribute.
  const int pieces = clamp(size - kUnit * unit, 0, kUnit) * shorts;
  [[dont_unroll]] for (uint left = (1u << pieces) - 1; left != 0; left >>= 1) {
    const uint bits = load_short(from + Address(uint(2 * findMSB(left))));
    raw.second = raw.second << 16 | uvec4(raw.first.w, raw.second.xyz) >> 16;
    raw.first = raw.first << 16 | uvec4(bits << 16, raw.first.xyz) >> 16;
  }
  return raw;
}

// Four or eight bytes at an even address, from just the aligned words that hold them.
uvec4 fetch_bytes(Address at, int count) {
  const uint skew = uint(at) & 2;
  const Address base = at - skew;
  const uint last = load_word(base + Address(count - 4 + 2 * skew));
  return count == 8 ? uvec4(load_pair(base), last, skew) : uvec4(load_word(base), last, 0, skew);
}

// Zeros beyond the row's `size`, which the unit does not pass if it `is_whole`.
uvec4 fetch_minifloats(Address row, int unit, int size, bool is_whole) {
  const Address from = row + Address(uint(kUnit * unit));
  if (is_whole || kUnit * unit + kUnit <= size) return fetch_bytes(from, kUnit);
  uvec2 words = uvec2(0);
  [[dont_unroll]] for (int at = size - kUnit * unit; at > 0;) {
    --at;
    const uint bits = load_short(from + Address(uint(at & ~1))) >> (at & 1) * 8;
    words = words << 8 | uvec2(bits << 24, words.x) >> 24;
  }
  return uvec4(words, 0, 0);
}

uint unit_in_block(Format format, int unit) {
  return uint(unit) % uint(format.block_values / kUnit);
}

// A unit has as many bytes as a code has bits. `first` gets the pairs of bytes that hold them.
Raw fetch_uniform(Format format, Address row, int unit) {
  const Address low = row + Address(uint(format.low.offset + (unit * format.low.bits & ~1)));
  const uint second = format.low.bits > 2 ? load_short(low + 2) : 0;
  const uint third = format.low.bits > 4 ? load_short(low + 4) : 0;
  return Raw(uvec4(load_short(low), second, third, 0), uvec4(load_short(row), 0, 0, 0));
}

Raw fetch(Side side, Address row, int unit, bool is_whole) {
  const Format format = side.format;
  if (format.encoding == kUniform) return fetch_uniform(format, row, unit);
  if (format.encoding == kMinifloat)
    return Raw(fetch_minifloats(row, unit, side.size, is_whole), uvec4(0));
  if (is_float(format)) return fetch_floats(format.id, row, unit, side.size, is_whole);
  const Address block =
      row + Address(uint(unit * kUnit) / format.block_values * format.block_bytes);
  const uint within = unit_in_block(format, unit);
  const bool is_split = format.low.split_halves != 0;
  const Address low =
      block + Address(format.low.offset + (is_split ? within % 2 * 8 : within * format.low.bits));
  Raw raw = kNothing;
  raw.first = format.low.bits == 2 ? uvec4(load_short(low), 0, 0, 0)
                                   : fetch_bytes(low, is_split ? 8 : format.low.bits);
  raw.second.x = load_short(block);
  if (format.minimum_offset != 0) raw.second.y = load_short(block + format.minimum_offset);
  if (format.high.bits != 0)
    raw.second.z = load_short(block + Address(format.high.offset + (within & ~1u)));
  return raw;
}

// ---- Unpacking ----

// A device's own conversion may make zero of a subnormal f16, such as a small scale. The host
// clears this only when it has added the execution mode that forbids that.
layout(constant_id = 14) const int kFlushesHalves = 1;

vec2 widened(uint halves) {
  if (kFlushesHalves == 0) return unpackHalf2x16(halves);
  return vec2(from_f16(halves & 0xFFFFu), from_f16(halves >> 16));
}

vec2 scale_and_minimum(Raw raw) { return widened(raw.second.x | raw.second.y << 16); }

// The eight bytes that fetch_bytes was asked for.
uvec2 bytes_of(Raw raw) {
  return raw.first.w == 0 ? raw.first.xy : raw.first.xy >> 16 | raw.first.yz << 16;
}

// A unit of minifloats as one of f16, too small by half_factor.
Raw as_halves(Format format, Raw raw) {
  const uvec4 pairs = bytes_of(raw).xxyy >> uvec4(0, 16, 0, 16) & 0xFFFFu;
  return Raw(minifloats_to_halves(format, pairs | pairs << 8), uvec4(0));
}

// One to a byte.
uvec2 codes_of(Format format, Raw raw, int unit) {
  const uint within = unit_in_block(format, unit);
  uvec2 codes = bytes_of(raw);
  if (format.low.split_halves != 0) {
    codes = codes >> within / 2 * 4 & 0x0F0F0F0Fu;
  } else if (format.low.bits == 4) {
    codes = uvec2(codes.x & 0xFFFFu, codes.x >> 16);
    codes = (codes | codes << 8) & 0x00FF00FFu;
    codes = (codes | codes << 4) & 0x0F0F0F0Fu;
  } else if (format.low.bits == 2) {
    codes = uvec2(codes.x & 0xFFu, codes.x >> 8) * 0x1001u;
    codes = (codes | codes << 6) & 0x03030303u;
  }
  if (format.high.bits == 0) return codes;
  // The product puts bit j of the four at bit 8j, with no carries.
  const uvec2 high = uvec2(raw.second.z) >> within % 2 * 8 + uvec2(0, 4) & 0xFu;
  return codes | (high * 0x00204081u & 0x01010101u) << format.low.bits;
}

vec4 levels_of(Side side, uint codes) {
  if (side.format.encoding == kMagnitude) return vec4(ivec4(codes) << ivec4(24, 16, 8, 0) >> 24);
  const ivec4 each = ivec4(codes) >> ivec4(0, 8, 16, 24) & 0xFF;
  if (side.format.level_count == 0) return vec4(each - side.format.zero);
  const ivec4 at = side.first_level + each;
  return vec4(levels[at.x], levels[at.y], levels[at.z], levels[at.w]);
}

Unit unpack_floats(int format, Raw raw) {
  const uvec4 words = raw.first;
  if (format == kF32) return Unit(uintBitsToFloat(words), uintBitsToFloat(raw.second));
  if (format == kF16)
    return Unit(widened(words.x), widened(words.y), widened(words.z), widened(words.w));
  const uvec4 up = uvec4(16, 0, 16, 0);
  return Unit(uintBitsToFloat(words.xxyy << up & 0xFFFF0000u),
              uintBitsToFloat(words.zzww << up & 0xFFFF0000u));
}

Unit uniform_levels(Format format, Raw raw, int unit) {
  const int bits = format.low.bits;
  const int skew = (unit * bits & 1) * 8;
  const uint low = (raw.first.x | raw.first.y << 16) >> skew;
  // The last four codes of five bits start in the second pair of bytes.
  const uint high = bits == 5 ? (raw.first.y | raw.first.z << 16) >> skew + 4 : low >> 4 * bits;
  const uvec4 shifts = uvec4(0, 1, 2, 3) * bits;
  const uint top = (1u << bits) - 1;
  return Unit(vec4(uvec4(low) >> shifts & top), vec4(uvec4(high) >> shifts & top)) * 2 - float(top);
}

Unit unpack(Side side, Raw raw, int unit) {
  if (side.format.encoding == kUniform)
    return uniform_levels(side.format, raw, unit) * scale_and_minimum(raw).x;
  if (side.format.encoding == kMinifloat)
    return unpack_floats(kF16, as_halves(side.format, raw)) * half_factor(side.format);
  if (is_float(side.format)) return unpack_floats(side.format.id, raw);
  const uvec2 codes = codes_of(side.format, raw, unit);
  const vec2 header = scale_and_minimum(raw);
  const Unit scaled = Unit(levels_of(side, codes.x), levels_of(side, codes.y)) * header.x;
  return side.format.minimum_offset != 0 ? scaled + header.y : scaled;
}

// For f32, f16 or bf16, as is known only at run time.
Unit load_unit(int format, Address row, int unit, int size) {
  return unpack_floats(format, fetch_floats(format, row, unit, size, false));
}

// One more in an exponent of all ones carries into the sign.
bool is_finite(Format format, Raw raw) {
  if (format.encoding == kMinifloat) raw = as_halves(format, raw);
  const uint exponents = format.id == kF32    ? 0x7F800000u
                         : format.id == kBf16 ? 0x7F807F80u
                                              : 0x7C007C00u;
  const uint ones = exponents & ~(exponents << 1);
  const uvec4 floats = is_float(format) ? raw.first : raw.second.xyxy;
  uvec4 carried = (floats & exponents) + ones;
  if (format.id == kF32) carried |= (raw.second & exponents) + ones;
  return ((carried.x | carried.y | carried.z | carried.w) & 0x80008000u) == 0;
}

float sum_of(vec4 four) { return (four.x + four.y) + (four.z + four.w); }
float greatest_of(vec4 four) { return max(max(four.x, four.y), max(four.z, four.w)); }
float peak_of(Unit values) { return greatest_of(max(abs(values[0]), abs(values[1]))); }

// `sum` plus the dot product.
float add_product(float sum, vec4 a, vec4 b) {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
float add_product(float sum, Unit a, Unit b) {
  return add_product(add_product(sum, a[0], b[0]), a[1], b[1]);
}
