// The turbo formats' rotation, diag(s2) * Hadamard * diag(s1) / sqrt(128), in the fork's order of
// operations, so that its bits are the same.
#pragma once

#include <array>
#include <cstdint>

namespace kvattn {

inline constexpr int kRotationValues = 128;

enum class Direction { forward, inverse };

namespace turbo {

using Signs = std::array<float, kRotationValues>;

// A set bit is -1.
constexpr Signs signs_of(const std::array<uint8_t, kRotationValues / 8>& bits) {
  Signs signs{};
  for (int i = 0; i < kRotationValues; ++i) signs[i] = (bits[i / 8] >> i % 8 & 1) != 0 ? -1 : 1;
  return signs;
}

inline constexpr Signs kS1 = signs_of({0x59, 0x03, 0x6a, 0xe4, 0x49, 0x59, 0xf8, 0x42, 0xbb, 0x3b,
                                       0xc6, 0xa4, 0xa9, 0x50, 0xf2, 0x49});
inline constexpr Signs kS2 = signs_of({0x90, 0xee, 0xac, 0x16, 0xdc, 0x8f, 0x62, 0x3f, 0x7a, 0x35,
                                       0xa5, 0xb7, 0x62, 0x65, 0xa5, 0xbe});
inline constexpr float kInverseRoot = 0.08838834764831845F;

}  // namespace turbo

// 1 / sqrt(width), for a rotation of 16, 32, 64 or 128 values.
constexpr float rotation_factor(int width) {
  return (width == 16 || width == 64 ? 0.125F : turbo::kInverseRoot) * (width <= 32 ? 2 : 1);
}

// In place, on Width values: a narrower rotation takes the first of the signs. They may be vectors,
// with a block in each lane.
template <int Width = kRotationValues, class Value>
[[gnu::always_inline]] inline void rotate(Value* values, Direction direction) {
  using namespace turbo;
  const Signs& before = direction == Direction::forward ? kS1 : kS2;
  const Signs& after = direction == Direction::forward ? kS2 : kS1;
  for (int i = 0; i < Width; ++i) values[i] *= before[i];
  for (int distance = 1; distance < Width; distance *= 2) {
    for (int first = 0; first < Width; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const Value a = values[i];
        const Value b = values[i + distance];
        values[i] = a + b;
        values[i + distance] = a - b;
      }
    }
  }
  for (int i = 0; i < Width; ++i) values[i] *= rotation_factor(Width) * after[i];
}

// The same for each `width` of `count` values. A width of 0 leaves them as they are.
template <class Value>
[[gnu::always_inline]] inline void rotate_runs(Value* values, int64_t count, int width,
                                               Direction direction) {
  for (Value* run = values; width != 0 && run < values + count; run += width) {
    if (width == 16) rotate<16>(run, direction);
    if (width == 32) rotate<32>(run, direction);
    if (width == 64) rotate<64>(run, direction);
    if (width == 128) rotate<128>(run, direction);
  }
}

}  // namespace kvattn
