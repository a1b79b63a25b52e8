#include <cmath>

#include "formats/codec.h"
#include "formats/rotation.h"
#include "formats/scalars.h"

namespace kvattn {
namespace {

// Codes are chosen with the unrounded scale, though decoders see only its f16.
template <const Format& F>
struct Block {
  float scale = 0;
  float minimum = 0;
  std::array<int, F.block_values> codes{};
};

// The first value of the greatest magnitude.
float peak_of(std::span<const float> values) {
  float peak = 0;
  for (const float value : values) peak = std::abs(value) > std::abs(peak) ? value : peak;
  return peak;
}

// Codes on an even grid. A scale too small to invert is stored as zero, with codes of zero.
template <const Format& F>
Block<F> quantize_evenly(std::span<const float> values) {
  constexpr int kTop = (1 << F.code_bits()) - 1;
  Block<F> block;
  if constexpr (F.encoding == Encoding::magnitude) {
    block.scale = std::abs(peak_of(values)) / 127;
  } else if constexpr (F.encoding == Encoding::peak) {
    block.scale = peak_of(values) / -F.zero;
  } else {
    block.minimum = *std::min_element(values.begin(), values.end());
    block.scale = (*std::max_element(values.begin(), values.end()) - block.minimum) / kTop;
  }
  const float inverse = block.scale == 0 ? 0 : 1 / block.scale;
  if (std::isinf(inverse) || std::isinf(block.scale)) return block;
  for (int i = 0; i < F.block_values; ++i) {
    const float steps = (values[i] - block.minimum) * inverse;
    block.codes[i] = F.encoding == Encoding::magnitude
                         ? static_cast<int>(std::round(steps)) & kTop
                         : std::min(kTop, static_cast<int>(steps + (F.zero + 0.5F)));
  }
  return block;
}

// Ties go up.
int nearest_level(std::span<const float> levels, float value) {
  int above = 1;
  for (size_t i = 1; i + 1 < levels.size(); ++i) above += levels[i] <= value ? 1 : 0;
  return value - levels[above - 1] < levels[above] - value ? above - 1 : above;
}

template <const Format& F>
Block<F> quantize_fitted(std::span<const float> values) {
  Block<F> block;
  const float peak = peak_of(values);
  if (std::abs(peak) < 1e-15F) {
    block.codes.fill(nearest_level(F.levels, 0));
    return block;
  }
  const float inverse = 1 / (peak / F.levels.front());
  float numerator = 0;
  float denominator = 0;
  for (int i = 0; i < F.block_values; ++i) {
    block.codes[i] = nearest_level(F.levels, values[i] * inverse);
    const float level = F.levels[block.codes[i]];
    const float weighted = values[i] * values[i] * level;
    numerator += weighted * values[i];
    denominator += weighted * level;
  }
  block.scale = denominator > 0 ? numerator / denominator : 0;
  return block;
}

float length_of(std::span<const float> values) {
  float sum = 0;
  for (const float value : values) sum += value * value;
  return std::sqrt(sum);
}

template <const Format& F>
Block<F> quantize_rotated(std::span<const float> values) {
  const float length = length_of(values);
  const float inverse = length > 1e-10F ? 1 / length : 0;
  std::array<float, kRotationValues> unit{};
  for (int i = 0; i < F.block_values; ++i) unit[i] = values[i] * inverse;
  rotate(unit.data(), Direction::forward);

  Block<F> block;
  for (int i = 0; i < F.block_values; ++i) {
    for (const float threshold : F.thresholds) block.codes[i] += threshold <= unit[i] ? 1 : 0;
  }
  for (int i = 0; i < F.block_values; ++i) unit[i] = F.levels[block.codes[i]];
  block.scale = length / length_of(unit);  // gives the decoded block the input's length
  return block;
}

template <const Format& F>
Block<F> quantize(const float* values) {
  const std::span block(values, F.block_values);
  if constexpr (F.encoding == Encoding::fitted) {
    return quantize_fitted<F>(block);
  } else if constexpr (F.encoding == Encoding::rotated) {
    return quantize_rotated<F>(block);
  } else {
    return quantize_evenly<F>(block);
  }
}

void put_bits(const Plane& plane, int index, int code, std::byte* bytes) {
  const auto [byte, shift] = plane.place(index);
  bytes[byte] |= static_cast<std::byte>((code & ((1 << plane.bits) - 1)) << shift);
}

template <const Format& F>
void encode_block(const float* __restrict values, std::byte* __restrict bytes) {
  if constexpr (F.encoding == Encoding::f32) {
    write(bytes, *values);
  } else if constexpr (F.encoding == Encoding::f16) {
    write(bytes, to_f16(*values));
  } else if constexpr (F.encoding == Encoding::bf16) {
    write(bytes, to_bf16(*values));
  } else if constexpr (F.is_minifloat()) {
    *bytes = static_cast<std::byte>(F.minifloat().encode(read<uint32_t>(values)));
  } else {
    const Block<F> block = quantize<F>(values);
    std::fill_n(bytes, F.block_bytes(), std::byte{0});
    write(bytes, to_f16(block.scale));
    if constexpr (F.has_minimum()) write(bytes + F.minimum_offset, to_f16(block.minimum));
    for (int i = 0; i < F.block_values; ++i) {
      put_bits(F.low, i, block.codes[i], bytes);
      put_bits(F.high, i, block.codes[i] >> F.low.bits, bytes);
    }
  }
}

template <const Format& F>
void encode_blocks(const float* values, int64_t count, std::byte* row) {
  for (int64_t block = 0; block < count / F.block_values; ++block) {
    encode_block<F>(values + block * F.block_values, row + block * F.block_bytes());
  }
}

constexpr auto kEncoders =
    per_format([]<const Format & F>() -> decltype(&encode_blocks<formats::f32>) {
      if constexpr (F.is_uniform()) {
        return nullptr;
      } else {
        return &encode_blocks<F>;
      }
    });

}  // namespace

void encode_row(const Format& format, const float* values, int64_t count, std::byte* row) {
  kEncoders[index_of(format)](values, count, row);
}

bool is_encodable(const Format& format, const float* block) {
  const auto all_within = [&](float bound) {
    return std::all_of(block, block + format.block_values,
                       [&](float value) { return std::abs(value) <= bound; });
  };
  if (all_within(kSurelyEncodable)) return true;
  if (!all_within(kNeverEncodable)) return false;
  std::array<std::byte, kMaxBlockValues> bytes{};
  encode_row(format, block, format.block_values, bytes.data());
  return std::isfinite(from_f16(read<uint16_t>(bytes.data()))) &&
         std::isfinite(from_f16(read<uint16_t>(bytes.data() + format.minimum_offset)));
}

}  // namespace kvattn
