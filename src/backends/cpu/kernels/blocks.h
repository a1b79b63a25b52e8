// Unpacks any block format in registers, a group of 32 values at a time, from its description.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

template <class ByteAt>
constexpr std::array<int8_t, kGroup> make_bytes(ByteAt byte_at) {
  std::array<int8_t, kGroup> bytes{};
  for (int i = 0; i < kGroup; ++i) bytes[i] = static_cast<int8_t>(byte_at(i));
  return bytes;
}

template <const Format& F>
struct Blocks {
  static constexpr int kBytes = F.block_bytes();
  static constexpr int kGroups = F.block_values / kGroup;
  static constexpr int kLowBytes = kGroup * F.low.bits / 8;  // per group

  static constexpr auto kLowMask = static_cast<int8_t>((1 << F.low.bits) - 1);
  static constexpr auto kHighBit = static_cast<int8_t>(1 << F.low.bits);

  // Whether the levels need more than a byte.
  static constexpr bool kFineLevels = std::ranges::any_of(F.levels, [](float level) {
    return level < -128 || level > 127 || level != static_cast<float>(static_cast<int>(level));
  });

  // The low plane is repeated across the register, and each copy shifted to another field.
  static constexpr Order kByteOrder = make_order([](int p) {
    if (F.low.packing == Packing::split_halves) return p;
    return p % kLowBytes * (8 / F.low.bits) + p / kLowBytes;
  });
  static constexpr Order kShortOrder = make_order(
      [](int p) { return kByteOrder[kFineLevels ? look_up_source(p) : widen_source(p)]; });

  // Each value's level if that fits a byte, or else its code.
  KVATTN_INLINE static Bytes bytes(const std::byte* block, int group) {
    Bytes codes = repeat_bytes<kLowBytes>(block + F.low.offset + group * kLowBytes);
    if constexpr (F.low.bits < 8) {
      using Quads [[gnu::vector_size(32)]] = uint64_t;
      constexpr auto shift = [](int quad) -> uint64_t { return quad * 8 / kLowBytes * F.low.bits; };
      codes =
          as<Bytes>(as<Quads>(codes) >> Quads{shift(0), shift(1), shift(2), shift(3)}) & kLowMask;
    }
    if constexpr (F.high.bits != 0) {
      static_assert(F.high.bits == 1);
      static constexpr auto kByte = make_bytes([](int p) { return kByteOrder[p] / 8; });
      static constexpr auto kBit = make_bytes([](int p) { return 1 << kByteOrder[p] % 8; });
      const Bytes bits = repeat_bytes<4>(block + F.high.offset + group * 4);
      const Bytes set =
          (shuffle_bytes(bits, as<Bytes>(kByte)) & as<Bytes>(kBit)) == as<Bytes>(kBit);
      if constexpr (F.zero == 1 << F.low.bits) return codes | (~set & (Bytes{} - kHighBit));
      codes |= set & kHighBit;
    }
    if constexpr (!F.levels.empty() && !kFineLevels) {
      static constexpr auto kLevels = make_bytes([](int i) { return level(i % 16); });
      return shuffle_bytes(as<Bytes>(kLevels), codes);
    }
    return codes - static_cast<int8_t>(F.zero);
  }

  // Levels as int16, in steps of short_step(Limit): fine ones are stretched to reach Limit.
  template <int Limit>
  KVATTN_INLINE static Shorts shorts(const std::byte* block, int group) {
    if constexpr (kFineLevels) {
      static constexpr ShortTable kTable = make_short_table([] {
        std::array<int16_t, 16> entries{};
        for (int i = 0; i < 16; ++i) {
          const float steps = level(i) / short_step(Limit);
          entries[i] = static_cast<int16_t>(steps + (steps < 0 ? -0.5F : 0.5F));
        }
        return entries;
      }());
      return look_up_shorts(kTable, bytes(block, group));
    } else {
      return widen(bytes(block, group));
    }
  }

  static constexpr float short_step(int limit) {
    return kFineLevels ? greatest_level() / static_cast<float>(limit) : 1;
  }

  static constexpr float greatest_level() {
    if (!F.levels.empty()) return std::max(-F.levels.front(), F.levels.back());
    return 1 << (F.has_minimum() ? F.code_bits() : F.code_bits() - 1);
  }

  static constexpr float level(int code) {
    return code < std::ssize(F.levels) ? F.levels[code] : 0;
  }

  // The same values as the reference decoder's, in kByteOrder.
  static void to_floats(const std::byte* row, int size, float* out) {
    for (const std::byte* end = row + F.row_bytes(size); row != end; row += kBytes) {
      const F32 scale = splat_f16(row);
      const F32 minimum = splat_f16(row + F.minimum_offset);
      KVATTN_UNROLL
      for (int group = 0; group < kGroups; ++group, out += kGroup) {
        store_parts(bytes(row, group), scale, minimum, out);
      }
    }
  }

  template <int Part = 0>
  KVATTN_INLINE static void store_parts(Bytes codes, F32 scale, F32 minimum, float* out) {
    static constexpr auto kTable = [] {
      std::array<float, 16> table{};
      for (int i = 0; i < 16; ++i) table[i] = level(i);
      return table;
    }();
    const I32 ints = to_ints<Part>(codes);
    const F32 levels =
        kFineLevels ? look_up_floats<F.levels.size()>(kTable.data(), ints) : to_float(ints);
    store(out + Part * kLanes, F.has_minimum() ? mul_add(levels, scale, minimum) : levels * scale);
    if constexpr ((Part + 1) * kLanes < kGroup) store_parts<Part + 1>(codes, scale, minimum, out);
  }
};

}  // namespace
}  // namespace kvattn::cpu
