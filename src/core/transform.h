// What happens to a row between its decoding and its encoding.
#pragma once

#include "core/view.h"
#include "formats/rotation.h"

namespace kvattn {

// In this order: pad with zeros, rotate, cut. The two sizes may differ only within a row's last run
// of 128 values.
struct Transform {
  int rotation = 0;  // how many values are rotated together: 16 to 128, or 0 for no rotation
  Direction direction = Direction::forward;

  // To some of a row's values, which start at a multiple of 128. Those from `given` on are padding.
  void apply(Range columns, int64_t given, float* values) const;
};

// Rows on their way to scattered cells.
struct Storing {
  View values;
  Transform transform;
  View cells;
  IndexView places;  // optional: for each [batch][token] of `values`, bytes to add to its cells

  [[nodiscard]] std::byte* cell(const RowIndex& at) const {
    return cells.row(at) + (places ? places[at.batch * values.tokens + at.token] : 0);
  }
};

// Rows of floats, whose magnitudes should all be below that of an f32.
struct Bounded {
  View rows;
  uint32_t limit_bits;
};

// Every block format can take a row of such values, with or without a rotation.
inline constexpr float kAlwaysSealable = 2048;

// Orders values by magnitude, with NaN on top.
constexpr uint32_t magnitude_rank(float value) { return std::bit_cast<uint32_t>(value) << 1; }

// The bits of the least f32 magnitude that rounds to more than a float format's greatest value.
constexpr uint32_t overflow_bits(const Format& format) {
  if (format.is_minifloat()) {
    const uint32_t half_step = 1U << (22 - format.low.bits);
    return std::bit_cast<uint32_t>(format.minifloat().decode(0x7E)) + half_step + 1;
  }
  if (format.encoding == Encoding::f16) return 0x477FF000;  // 65,520
  return format.encoding == Encoding::bf16 ? 0x7F7F8000 : 0x7F800000;
}

// Whether whole blocks stay finite in a format, be it a float or a block format.
bool stays_finite(const Format& format, const float* values, int64_t count);

}  // namespace kvattn
