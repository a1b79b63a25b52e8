// Encodes, decodes and rotates, from key_format() to value_format(). A group takes a run of 128
// values, and a thread one value. Each thread works out its block's scale by the reference
// encoder's operations in the reference's order, so the bytes are the same.

namespace msl {

struct Run {
  float values[kUtilityThreads], others[kUtilityThreads];
  uint codes[kUtilityThreads];
};

// A thread's code, with its block's scale and minimum.
struct Quantized {
  int code;
  float scale, minimum;
};

// Lets all threads read each one's value.
METAL_FUNC void publish(threadgroup float* everyone, int member, float value) {
  barrier();
  everyone[member] = value;
  barrier();
}

METAL_FUNC float decoded(constant Convert& call, threadgroup Run& run, RowIndex at, int index,
                         int member) {
  const Format format = key_format();
  if (format.level_count != 0) publish(run.others, member, call.from_codec.levels[member % 16]);
  if (index >= call.from.size) return 0;
  const device uchar* row = row_of(call.from, at);
  if (format.encoding == kMinifloat) return from_minifloat(format, load<uchar>(row + index));
  if (is_float(format)) return load_float(format.id, row, index);
  const int unit = index / kUnit;
  return unpack(format, fetch_codes(format, row, unit), unit, run.others, no_offsets())
      .values[index % kUnit];
}

METAL_FUNC float rotated(constant Convert& call, threadgroup Run& run, int member, float value) {
  value = times(value, call.before[member]);
  for (int gap = 1; gap < call.width; gap *= 2) {
    publish(run.others, member, value);
    value = (member & gap) == 0 ? plus(value, run.others[member + gap])
                                : minus(run.others[member - gap], value);
  }
  return times(value, call.after[member]);
}

METAL_FUNC int block_start(int member) {
  return member / value_format().block_values * value_format().block_values;
}

// The first value of the greatest magnitude.
METAL_FUNC float peak_of(const threadgroup float* block) {
  float peak = 0;
  for (int i = 0; i < value_format().block_values; ++i)
    peak = fabs(raised(block[i])) > fabs(raised(peak)) ? float(block[i]) : peak;
  return peak;
}

METAL_FUNC Quantized on_even_grid(const threadgroup float* block, float value) {
  const Format format = value_format();
  const int top = (1 << (format.low.bits + format.high.bits)) - 1;
  Quantized own = {};
  if (format.encoding == kRange) {
    float high = own.minimum = block[0];
    for (int i = 1; i < format.block_values; ++i) {
      if (raised(block[i]) < raised(own.minimum)) own.minimum = block[i];
      if (raised(block[i]) > raised(high)) high = block[i];
    }
    own.scale = over(minus(high, own.minimum), float(top));
  } else {
    const float peak = peak_of(block);
    own.scale = format.encoding == kPeak ? over(peak, float(-format.zero)) : over(fabs(peak), 127);
  }
  const float steps = times(minus(value, own.minimum), inverse_of(own.scale));
  if (!isfinite(steps)) return own;
  own.code = format.encoding == kMagnitude ? int(round(steps)) & top
                                           : least(top, int(steps + (float(format.zero) + 0.5F)));
  return own;
}

METAL_FUNC Quantized fitted(constant Convert& call, threadgroup Run& run, int member, float value) {
  constant float* levels = call.to_codec.levels;
  const int start = block_start(member);
  const float peak = peak_of(run.values + start);
  const bool vanishes = fabs(peak) < 1e-15F;
  const float wanted = vanishes ? 0 : value * (1 / (peak / levels[0]));
  int above = 1;
  for (int i = 1; i + 1 < value_format().level_count; ++i) above += levels[i] <= wanted ? 1 : 0;
  const int code = wanted - levels[above - 1] < levels[above] - wanted ? above - 1 : above;
  publish(run.others, member, levels[code]);
  float numerator = 0;
  float denominator = 0;
  for (int i = start; i < start + value_format().block_values; ++i) {
    const float weighted = run.values[i] * run.values[i] * run.others[i];
    numerator += weighted * run.values[i];
    denominator += weighted * run.others[i];
  }
  return {code, !vanishes && denominator > 0 ? numerator / denominator : 0, 0};
}

METAL_FUNC float length_of(const threadgroup float* values) {
  float sum = 0;
  for (int i = 0; i < kUtilityThreads; ++i) sum += values[i] * values[i];
  return sqrt(sum);
}

METAL_FUNC Quantized rotated_and_sorted(constant Convert& call, threadgroup Run& run, int member,
                                        float value) {
  const float norm = length_of(run.values);
  const float unit = rotated(call, run, member, value * (norm > 1e-10F ? 1 / norm : 0));
  int code = 0;
  for (int i = 0; i + 1 < value_format().level_count; ++i)
    code += call.to_codec.thresholds[i] <= unit ? 1 : 0;
  publish(run.others, member, call.to_codec.levels[code]);
  return {code, norm / length_of(run.others), 0};
}

METAL_FUNC Quantized quantized(constant Convert& call, threadgroup Run& run, int member,
                               float value) {
  publish(run.values, member, value);
  if (value_format().encoding == kFitted) return fitted(call, run, member, value);
  if (value_format().encoding == kRotated) return rotated_and_sorted(call, run, member, value);
  return on_even_grid(run.values + block_start(member), value);
}

// Of a block that cannot be encoded, blames a value that is not finite, or else the greatest.
METAL_FUNC bool is_at_fault(const threadgroup float* block, Quantized own, float value) {
  uint worst = 0;
  for (int i = 0; i < value_format().block_values; ++i)
    worst = greatest(worst, as_type<uint>(float(block[i])) & 0x7FFFFFFF);
  const bool encodes =
      fabs(value) <= 1e7F && isfinite(float(half(own.scale)) + float(half(own.minimum)));
  return !encodes && (as_type<uint>(value) & 0x7FFFFFFF) == worst;
}

// The byte of a plane that lies at `at` in its block, or else 0.
METAL_FUNC uint plane_byte(const threadgroup uint* codes, Plane plane, int shift, int at) {
  const int index = at - plane.offset;
  if (index < 0 || index >= value_format().block_values * plane.bits / 8) return 0;
  uint byte = 0;
  for (int i = 0; i * plane.bits < 8; ++i) {
    const uint code = codes[plane.split_halves != 0 ? index + 16 * i : index * 8 / plane.bits + i];
    byte |= (code >> shift & ((1U << plane.bits) - 1)) << i * plane.bits;
  }
  return byte;
}

// The two bytes at an even place in a block.
METAL_FUNC ushort block_short(const threadgroup uint* codes, Quantized own, int at) {
  const Format format = value_format();
  if (at == 0) return to_half_bits(own.scale);
  if (at == format.minimum_offset) return to_half_bits(own.minimum);
  uint pair = 0;
  for (int i = 0; i < 2; ++i) {
    pair |= (plane_byte(codes, format.low, 0, at + i) |
             plane_byte(codes, format.high, format.low.bits, at + i))
            << 8 * i;
  }
  return ushort(pair);
}

METAL_FUNC void blame(constant Convert& call, RowIndex at, int index, float value) {
  if (!report(call.fault, call.refusal, kValue, at)) return;
  call.fault->format = value_format().id;
  call.fault->index = index;
  call.fault->found = as_type<uint>(value);
}

METAL_FUNC void convert(constant Convert& call, threadgroup Run& run, int group, int member) {
  if (call.fault == nullptr && is_refused(call.refusal)) return;
  const Format format = value_format();
  const RowIndex at = row_at(call.rows, group / call.runs_per_row);
  const int index = group % call.runs_per_row * kUtilityThreads + member;
  float value = decoded(call, run, at, index, member);
  if (call.rotates != 0) value = rotated(call, run, member, value);
  const bool exists = index < call.to.size;
  device uchar* row = row_of(call.to, at);
  if (call.places.data != nullptr)
    row += load_index(call.places, at.batch * call.rows.tokens + at.token);
  if (is_float(format)) {
    if (call.fault == nullptr && exists) {
      if (format.encoding == kMinifloat) {
        store(row + index, to_minifloat(format, value));
      } else {
        store_float(format.id, row, index, value);
      }
    }
    if (call.fault != nullptr && (as_type<uint>(value) & 0x7FFFFFFF) >= call.overflow_bits)
      blame(call, at, index, value);
    return;
  }

  const Quantized own = quantized(call, run, member, value);
  run.codes[member] = own.code;
  barrier();
  if (!exists) return;
  const int start = block_start(member);
  if (call.fault == nullptr) {
    const int place = 2 * (member - start);
    if (place >= format.block_bytes) return;
    store(row + long(index / format.block_values) * format.block_bytes + place,
          block_short(run.codes + start, own, place));
  } else if (is_at_fault(run.values + start, own, value)) {
    blame(call, at, index, value);
  }
}

}  // namespace msl
