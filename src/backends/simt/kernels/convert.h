// Encodes, decodes and rotates. A group takes a run of 128 values, and a thread one value. Each
// thread works out its block's scale by the reference encoder's operations in the reference's
// order, so the bytes are the same.
#pragma once

#include "backends/simt/kernels/basics.h"

namespace kvattn::simt {
namespace {

class Convert {
 public:
  using Arguments = ConvertArguments;

  static KVATTN_DEVICE void run(const Arguments& call) {
    if (call.fault == nullptr && is_refused(call.refusal)) return;
    const RowIndex at = row_at(call.rows, group_index() / call.runs_per_row);
    const int first = group_index() % call.runs_per_row * kUtilityThreads;
    const int index = first + thread_index();
    float value = 0;
    if (index < call.from.size)
      value = decode(call.from_codec, call.from.row(at.batch, at.head, at.token), index);
    if (call.rotates != 0) value = rotated(call, value);

    const Format& format = call.to_codec.format;
    const bool exists = index < call.to.size;
    std::byte* row = call.to.row(at.batch, at.head, at.token);
    if (call.places.data != nullptr)
      row += load_index(call.places, at.batch * call.rows.tokens + at.token);
    const auto blame = [&]() KVATTN_LAMBDA {
      report(
          {Fault::value, format.id, at.batch, at.head, at.token, index, std::bit_cast<Word>(value)},
          call.fault, call.refusal);
    };
    if (format.is_float()) {
      if (call.fault == nullptr && exists) store_value(format, row, index, value);
      if (call.fault != nullptr && magnitude_bits(value) >= call.overflow_bits) blame();
      return;
    }
    const Quantized own = quantize(call, value);
    if (call.fault == nullptr) {
      const int count = least(kUtilityThreads, call.to.size - first);
      write_blocks(format, own, count, row + format.row_bytes(first));
    } else if (exists && is_at_fault(format, own, value)) {
      blame();
    }
  }

 private:
  // A thread's code, with its block's scale and minimum.
  struct Quantized {
    int code;
    float scale, minimum;
  };

  static KVATTN_DEVICE float* values() { return shared_at<float>(0); }
  static KVATTN_DEVICE float* others() { return values() + kUtilityThreads; }
  static KVATTN_DEVICE Word* codes() { return shared_at<Word>(8 * kUtilityThreads); }

  static KVATTN_DEVICE int bits_at(const Plane& plane, const std::byte* block, int index) {
    const Plane::Place place = plane.place(index);
    return load<uint8_t>(block + place.byte) >> place.shift & ((1 << plane.bits) - 1);
  }

  static KVATTN_DEVICE float decode(const Codec& codec, const std::byte* row, int index) {
    const Format& format = codec.format;
    if (format.is_minifloat()) return format.minifloat().decode(load<uint8_t>(row + index));
    if (format.is_float()) return load_float(format.id, row, index);
    const std::byte* block = row + format.row_bytes(index);
    const int i = index % format.block_values;
    const int code = bits_at(format.low, block, i) | bits_at(format.high, block, i)
                                                         << format.low.bits;
    const int whole =
        format.encoding == Encoding::magnitude ? static_cast<int8_t>(code) : code - format.zero;
    const float level = codec.level_count != 0 ? codec.levels[code] : static_cast<float>(whole);
    const float product = level * low_half(load<Half>(block));
    return format.has_minimum() ? product + low_half(load<Half>(block + format.minimum_offset))
                                : product;
  }

  static KVATTN_DEVICE void store_value(const Format& format, std::byte* row, int index,
                                        float value) {
    if (!format.is_minifloat()) return store_float(format.id, row, index, value);
    store(row + index, static_cast<uint8_t>(format.minifloat().encode(std::bit_cast<Word>(value))));
  }

  // Lets all threads read each one's value.
  static KVATTN_DEVICE void publish(float* all, float value) {
    barrier();
    all[thread_index()] = value;
    barrier();
  }

  static KVATTN_DEVICE float rotated(const Arguments& call, float value) {
    const int i = thread_index();
    value *= call.before[i];
    for (int distance = 1; distance < call.width; distance *= 2) {
      publish(others(), value);
      value = (i & distance) == 0 ? value + others()[i + distance] : others()[i - distance] - value;
    }
    return value * call.after[i];
  }

  // The first value of the greatest magnitude.
  static KVATTN_DEVICE float peak_of(const float* block, int count) {
    float peak = 0;
    for (int i = 0; i < count; ++i) peak = magnitude(block[i]) > magnitude(peak) ? block[i] : peak;
    return peak;
  }

  static KVATTN_DEVICE int block_start(const Format& format) {
    return thread_index() / format.block_values * format.block_values;
  }

  static KVATTN_DEVICE Quantized quantize(const Arguments& call, float value) {
    const Codec& codec = call.to_codec;
    publish(values(), value);
    if (codec.format.encoding == Encoding::fitted) return fit(codec, value);
    if (codec.format.encoding == Encoding::rotated) return rotate_and_sort(call, value);
    return on_even_grid(codec.format, value);
  }

  static KVATTN_DEVICE Quantized on_even_grid(const Format& format, float value) {
    const float* block = values() + block_start(format);
    const int top = (1 << format.code_bits()) - 1;
    Quantized own{};
    if (format.encoding == Encoding::range) {
      float high = own.minimum = block[0];
      for (int i = 1; i < format.block_values; ++i) {
        own.minimum = least(own.minimum, block[i]);
        high = greatest(high, block[i]);
      }
      own.scale = (high - own.minimum) / static_cast<float>(top);
    } else {
      const float peak = peak_of(block, format.block_values);
      own.scale = format.encoding == Encoding::peak ? peak / static_cast<float>(-format.zero)
                                                    : magnitude(peak) / 127;
    }
    const float inverse = own.scale == 0 ? 0 : 1 / own.scale;
    const float steps = (value - own.minimum) * inverse;
    if (!is_finite(steps)) return own;
    own.code = format.encoding == Encoding::magnitude
                   ? static_cast<int>(__builtin_roundf(steps)) & top
                   : least(top, static_cast<int>(steps + (static_cast<float>(format.zero) + 0.5F)));
    return own;
  }

  static KVATTN_DEVICE Quantized fit(const Codec& codec, float value) {
    const int start = block_start(codec.format);
    const float peak = peak_of(values() + start, codec.format.block_values);
    const bool vanishes = magnitude(peak) < 1e-15F;
    const float wanted = vanishes ? 0 : value * (1 / (peak / codec.levels[0]));
    int above = 1;
    for (int i = 1; i + 1 < codec.level_count; ++i) above += codec.levels[i] <= wanted ? 1 : 0;
    const bool lower = wanted - codec.levels[above - 1] < codec.levels[above] - wanted;
    const int code = lower ? above - 1 : above;
    publish(others(), codec.levels[code]);
    float numerator = 0;
    float denominator = 0;
    for (int i = start; i < start + codec.format.block_values; ++i) {
      const float weighted = values()[i] * values()[i] * others()[i];
      numerator += weighted * values()[i];
      denominator += weighted * others()[i];
    }
    return {code, !vanishes && denominator > 0 ? numerator / denominator : 0};
  }

  static KVATTN_DEVICE float length_of(const float* run) {
    float sum = 0;
    for (int i = 0; i < kRotationValues; ++i) sum += run[i] * run[i];
    return square_root(sum);
  }

  static KVATTN_DEVICE Quantized rotate_and_sort(const Arguments& call, float value) {
    const Codec& codec = call.to_codec;
    const float length = length_of(values());
    const float unit = rotated(call, value * (length > 1e-10F ? 1 / length : 0));
    int code = 0;
    for (int i = 0; i + 1 < codec.level_count; ++i) code += codec.thresholds[i] <= unit ? 1 : 0;
    publish(others(), codec.levels[code]);
    return {code, length / length_of(others())};
  }

  // Of a block that cannot be encoded, blames a value that is not finite, or else the greatest.
  static KVATTN_DEVICE bool is_at_fault(const Format& format, const Quantized& own, float value) {
    const float* block = values() + block_start(format);
    Word worst = 0;
    for (int i = 0; i < format.block_values; ++i) worst = greatest(worst, magnitude_bits(block[i]));
    const Word header = pack_halves(own.scale, own.minimum);
    return magnitude_bits(value) == worst && !(magnitude(value) <= kNeverEncodable &&
                                               is_finite(low_half(header) + high_half(header)));
  }

  // The byte of a plane that lies at `at` in its block, or else 0.
  static KVATTN_DEVICE Word plane_byte(const Format& format, const Plane& plane, int shift,
                                       const Word* block, int at) {
    const int index = at - plane.offset;
    if (index < 0 || index >= format.block_values * plane.bits / 8) return 0;
    Word byte = 0;
    for (int i = 0; i < 8 / plane.bits; ++i) {
      const Word code = block[plane.packing == Packing::split_halves ? index + 16 * i
                                                                     : index * 8 / plane.bits + i];
      byte |= (code >> shift & ((1U << plane.bits) - 1)) << i * plane.bits;
    }
    return byte;
  }

  // A block's threads write its bytes, two each.
  static KVATTN_DEVICE void write_blocks(const Format& format, const Quantized& own, int count,
                                         std::byte* to) {
    codes()[thread_index()] = own.code;
    barrier();
    const int start = block_start(format);
    const int at = 2 * (thread_index() - start);
    if (start >= count || at >= format.block_bytes()) return;
    Word pair = 0;
    for (int i = 0; i < 2; ++i) {
      pair |= (plane_byte(format, format.low, 0, codes() + start, at + i) |
               plane_byte(format, format.high, format.low.bits, codes() + start, at + i))
              << 8 * i;
    }
    if (at == format.minimum_offset) pair = to_f16(own.minimum);
    if (at == 0) pair = to_f16(own.scale);
    store(to + format.row_bytes(start) + at, static_cast<Half>(pair));
  }
};

}  // namespace
}  // namespace kvattn::simt
