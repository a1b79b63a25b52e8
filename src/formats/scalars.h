// Unaligned access, and conversions of 16-bit floats. None depends on how subnormals are treated.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace kvattn {

static_assert(std::endian::native == std::endian::little, "cache formats are little-endian");

template <class T>
[[gnu::always_inline]] inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

constexpr float from_f16(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00U ? 224U << 23 : 112U << 23;
  const uint32_t bits = magnitude < 0x400U
                            ? std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                            : (magnitude << 13) + rebias;
  return std::bit_cast<float>(bits | (half & 0x8000U) << 16);
}

// Rounds to nearest even.
constexpr uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  // The last place of 0.5 is 2^-24, so the addition rounds to a subnormal half's precision.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
  const uint32_t normal = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
  const uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
  const uint32_t overflow = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  return static_cast<uint16_t>((magnitude < 143U << 23 ? finite : overflow) |
                               (bits >> 16 & 0x8000U));
}

constexpr float from_bf16(uint16_t brain) { return std::bit_cast<float>(uint32_t{brain} << 16); }

// Rounds to nearest even.
constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<uint16_t>(bits >> 16 | 0x40U);
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

}  // namespace kvattn
