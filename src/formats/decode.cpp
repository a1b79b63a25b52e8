#include "formats/codec.h"
#include "formats/scalars.h"

namespace kvattn {
namespace {

int bits_at(const Plane& plane, const std::byte* block, int index) {
  const auto [byte, shift] = plane.place(index);
  return std::to_integer<int>(block[byte]) >> shift & ((1 << plane.bits) - 1);
}

template <const Format& F>
float level_at(const std::byte* block, int index) {
  const int code = bits_at(F.low, block, index) | bits_at(F.high, block, index) << F.low.bits;
  if constexpr (!F.levels.empty()) return F.levels[code];
  if constexpr (F.encoding == Encoding::magnitude) return static_cast<int8_t>(code);
  return static_cast<float>(code - F.zero);
}

template <const Format& F>
void decode_block(const std::byte* __restrict block, float* __restrict values) {
  if constexpr (F.encoding == Encoding::f32) {
    *values = read<float>(block);
  } else if constexpr (F.encoding == Encoding::f16) {
    *values = from_f16(read<uint16_t>(block));
  } else if constexpr (F.encoding == Encoding::bf16) {
    *values = from_bf16(read<uint16_t>(block));
  } else if constexpr (F.is_minifloat()) {
    *values = F.minifloat().decode(read<uint8_t>(block));
  } else {
    const float scale = from_f16(read<uint16_t>(block));
    const float minimum = from_f16(read<uint16_t>(block + F.minimum_offset));
#pragma GCC unroll 128
    for (int i = 0; i < F.block_values; ++i) {
      const float product = level_at<F>(block, i) * scale;
      values[i] = F.has_minimum() ? product + minimum : product;
    }
  }
}

template <const Format& F>
void decode_blocks(const std::byte* row, int64_t count, float* values) {
  for (int64_t block = 0; block < count / F.block_values; ++block) {
    decode_block<F>(row + block * F.block_bytes(), values + block * F.block_values);
  }
}

// Codes follow one another from the lowest bit on, so eight take as many bytes as one has bits.
template <const Format& F>
void decode_uniform(const std::byte* row, int64_t count, float* values) {
  const float scale = from_f16(read<uint16_t>(row));
  for (int64_t unit = 0; unit < count / 8; ++unit) {
    uint64_t codes = 0;
    std::memcpy(&codes, row + F.low.offset + unit * F.low.bits, F.low.bits);
    for (int i = 0; i < 8; ++i, codes >>= F.low.bits)
      *values++ =
          static_cast<float>(2 * static_cast<int>(codes & F.top_code()) - F.top_code()) * scale;
  }
}

constexpr auto kDecoders = per_format([]<const Format & F>() {
  if constexpr (F.is_uniform()) {
    return &decode_uniform<F>;
  } else {
    return &decode_blocks<F>;
  }
});

}  // namespace

void decode_row(const Format& format, const std::byte* row, int64_t count, float* values) {
  kDecoders[index_of(format)](row, count, values);
}

}  // namespace kvattn
