// What the kernels know of a block format, and its rows as f32.
//
// Code goes by a format's Layout, of which there are few. Its offsets and levels are data, in
// BlockLevels, so another format with the same layout costs only its description.
//
// A chunk is 16 bytes of a block's low bits, with the high bits that go with them. Each of those
// bytes holds one or more fields.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

struct Layout {
  int block_values, low_bits;
  bool split_halves, has_high_bit, has_table;

  [[nodiscard]] constexpr int fields() const { return 8 / low_bits; }
  [[nodiscard]] constexpr int chunk_values() const { return 16 * fields(); }
  [[nodiscard]] constexpr int chunks() const { return block_values / chunk_values(); }
  [[nodiscard]] constexpr int codes() const { return 1 << (low_bits + (has_high_bit ? 1 : 0)); }
  // Which of a chunk's values this is, and so which of its high bits.
  [[nodiscard]] constexpr int element(int byte, int field) const {
    return split_halves ? byte + 16 * field : byte * fields() + field;
  }
};

constexpr Layout layout_of(const Format& format) {
  return {format.block_values, format.low.bits, format.low.packing == Packing::split_halves,
          format.high.bits != 0, !format.levels.empty()};
}

constexpr int nearest_int(float value) {
  return static_cast<int>(value + (value < 0 ? -0.5F : 0.5F));
}

// The squared error of a table in multiples of `step`, relative to its levels.
constexpr float table_error(const Format& format, float step) {
  float error = 0;
  float squares = 0;
  for (const float exact : format.levels) {
    const float miss = static_cast<float>(nearest_int(exact / step)) * step - exact;
    error += miss * miss;
    squares += exact * exact;
  }
  return format.levels.empty() ? 0 : error / squares;
}

// A table of fractions becomes the integers up to `most` that fit it best.
constexpr BlockLevels levels_of(const Format& format, int most) {
  BlockLevels levels{format.block_values, format.block_bytes(),  format.low.offset,
                     format.high.offset,  format.minimum_offset, format.zero};
  levels.limit = 1 << (format.code_bits() - 1);
  if (format.levels.empty()) return levels;
  const float greatest = -format.levels.front();
  float least_error = table_error(format, 1);
  for (int top = most; top > most / 2 && least_error > 0; --top) {
    const float step = greatest / static_cast<float>(top);
    const float error = table_error(format, step);
    if (error >= least_error) continue;
    levels.step = step;
    least_error = error;
  }
  levels.limit = nearest_int(greatest / levels.step);
  for (size_t code = 0; code < 16; ++code) {
    levels.exact[code] = format.levels[code % format.levels.size()];
    const int level = nearest_int(levels.exact[code] / levels.step);
    levels.low_bytes[code] = static_cast<int8_t>(level);
    levels.high_bytes[code] = static_cast<int8_t>(level >> 8);
  }
  return levels;
}

// A vector with make(i) in element i.
template <class Vector, class Make>
constexpr auto make_elements(Make make) {
  using Element = std::remove_cvref_t<decltype(Vector{}[0])>;
  std::array<Element, sizeof(Vector) / sizeof(Element)> elements{};
  for (int i = 0; i < std::ssize(elements); ++i) elements[i] = static_cast<Element>(make(i));
  return elements;
}

// Position p of a chunk holds element_at(p).
template <Layout L, auto ElementAt>
inline constexpr auto kChunkOrder = [] {
  std::array<uint8_t, L.chunk_values()> order{};
  for (int position = 0; position < L.chunk_values(); ++position)
    order[position] = ElementAt(position);
  return order;
}();

template <Layout L, auto ElementAt>
constexpr Order chunk_order() {
  return std::ranges::is_sorted(kChunkOrder<L, ElementAt>) ? Order{} : kChunkOrder<L, ElementAt>;
}

// Lane i has the 32 high bits that hold that of element ElementOf(i).
template <auto ElementOf>
KVATTN_INLINE I32 high_words(const std::byte* high) {
  static constexpr auto kWord = make_elements<I32>([](int i) { return ElementOf(i) / 32; });
  constexpr int kLast = std::ranges::max(kWord);
  return as<I32>(kWord) == 0 ? splat(read<int32_t>(high)) : splat(read<int32_t>(high + 4 * kLast));
}

template <Layout L>
constexpr int decoded_element(int position) {
  return L.element(position % 16, position / 16);
}

template <Layout L>
void decode_blocks(const FormatKernels& format, const std::byte* row, int size, float* out) {
  const BlockLevels& levels = format.keys.levels;
  const float* end = out + size;
  for (; out != end; row += levels.block_bytes) {
    const F32 scale = splat_f16(row);
    const F32 minimum = levels.minimum_offset != 0 ? splat_f16(row + 2) : splat(-0.0F);
    for (int chunk = 0; chunk < L.chunks(); ++chunk, out += L.chunk_values()) {
      unroll<L.chunk_values() / kLanes>([&](auto vector) KVATTN_LAMBDA {
        constexpr int kFirst = vector * kLanes;
        I32 codes = widen_bytes(row + levels.low_offset + chunk * 16 + kFirst % 16);
        if constexpr (L.low_bits < 8)
          codes = codes >> kFirst / 16 * L.low_bits & ((1 << L.low_bits) - 1);
        if constexpr (L.has_high_bit) {
          constexpr auto element_of = [](int lane) { return decoded_element<L>(kFirst + lane); };
          static constexpr auto kShift =
              make_elements<U32>([=](int i) { return element_of(i) % 32; });
          const I32 high =
              high_words<element_of>(row + levels.high_offset + chunk * 2 * L.fields());
          codes |= as<I32>((as<U32>(high) >> as<U32>(kShift) & 1) << L.low_bits);
        }
        F32 values;
        if constexpr (L.has_table) {
          values = look_up<L.codes()>(levels.exact.data(), codes);
        } else {
          values = to_float(L.low_bits == 8 ? codes : codes - levels.zero);
        }
        store(out + kFirst, mul_add(values, scale, minimum));
      });
    }
  }
}

}  // namespace
}  // namespace kvattn::cpu
