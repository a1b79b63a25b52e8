// Encoders that write the reference encoders' bytes. A lane is a block, so each lane can do the
// reference's operations in the reference's order.
#pragma once

#include "backends/cpu/kernels/math.h"
#include "formats/rotation.h"

namespace kvattn::cpu {
namespace {

// As to_f16 and to_bf16, in the low half of each lane.
template <Encoding To>
KVATTN_INLINE I32 narrow(F32 value) {
  const auto bits = as<U32>(value);
  const auto magnitude = as<I32>(abs(value));
  const I32 is_nan = magnitude > 0x7F800000;
  if constexpr (To == Encoding::bf16) {
    return as<I32>(is_nan ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  } else {
    const I32 subnormal = as<I32>(abs(value) + 0.5F) - 0x3F000000;
    const I32 normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const I32 finite = magnitude < 113 << 23 ? subnormal : normal;
    return (magnitude < 143 << 23 ? finite : 0x7C00 | (is_nan & 0x200)) |
           as<I32>(bits >> 16 & 0x8000);
  }
}

template <const Format& F>
void narrow_floats(const float* values, int count, std::byte* const* out) {
  std::byte* row = out[0];
  if constexpr (F.encoding == Encoding::f32) {
    std::memcpy(row, values, F.row_bytes(count));
  } else {
    const auto narrowed = [&](int i) KVATTN_LAMBDA {
      if constexpr (F.is_minifloat()) {
        return __builtin_convertvector(F.minifloat().encode(read<U32>(values + i)), LaneBytes);
      } else {
        return __builtin_convertvector(narrow<F.encoding>(load(values + i)), LaneShorts);
      }
    };
    int done = 0;
    for (; done + kLanes <= count; done += kLanes) write(row + F.row_bytes(done), narrowed(done));
    if (done == count) return;
    const auto tail = narrowed(done);
    std::memcpy(row + F.row_bytes(done), &tail, F.row_bytes(count - done));
  }
}

template <const Format& F>
class BlockEncoder {
 public:
  explicit BlockEncoder(const float* blocks) {
    for (int first = 0; first < F.block_values; first += kLanes) {
      Square square;
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(blocks + i * F.block_values + first);
      transpose(square);
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) values_[first + i] = square[i];
    }
    if constexpr (F.encoding == Encoding::fitted) {
      quantize_fitted();
    } else if constexpr (F.encoding == Encoding::rotated) {
      quantize_rotated();
    } else {
      quantize_evenly();
    }
  }

  void write_to(int count, std::byte* const* out) const {
    constexpr int kWords = round_up(ceil_div(F.block_bytes(), 4), kLanes);
    std::array<U32, kWords> words{};
    words[0] = as<U32>(narrow<Encoding::f16>(scale_));
    if constexpr (F.has_minimum()) {
      static_assert(F.minimum_offset == 2);
      words[0] |= as<U32>(narrow<Encoding::f16>(minimum_)) << 16;
    }
    const auto put = [&](const Plane& plane, int index, I32 code) KVATTN_LAMBDA {
      const auto [byte, shift] = plane.place(index);
      words[byte / 4] |= as<U32>(code & ((1 << plane.bits) - 1)) << (byte % 4 * 8 + shift);
    };
#pragma GCC unroll 128
    for (int i = 0; i < F.block_values; ++i) {
      put(F.low, i, codes_[i]);
      if constexpr (F.high.bits != 0) put(F.high, i, codes_[i] >> F.low.bits);
    }
    std::array<std::array<float, kWords>, kLanes> blocks;
    for (int first = 0; first < kWords; first += kLanes) {
      auto square = read<Square>(&words[first]);
      transpose(square);
      KVATTN_UNROLL
      for (int i = 0; i < kLanes; ++i) store(&blocks[i][first], square[i]);
    }
    for (int i = 0; i < count; ++i) std::memcpy(out[i], blocks[i].data(), F.block_bytes());
  }

 private:
  // The first value of the greatest magnitude.
  [[nodiscard]] F32 peak() const {
    F32 peak{};
    for (const F32 value : values_) peak = abs(value) > abs(peak) ? value : peak;
    return peak;
  }

  [[nodiscard]] F32 length() const {
    F32 sum{};
    for (const F32 value : values_) sum += value * value;
    return square_root(sum);
  }

  void quantize_evenly() {
    constexpr int kTop = (1 << F.code_bits()) - 1;
    if constexpr (F.encoding == Encoding::magnitude) {
      scale_ = abs(peak()) / 127;
    } else if constexpr (F.encoding == Encoding::peak) {
      scale_ = peak() / static_cast<float>(-F.zero);
    } else {
      F32 greatest = minimum_ = values_[0];
      for (const F32 value : values_) {
        minimum_ = value < minimum_ ? value : minimum_;
        greatest = greatest < value ? value : greatest;
      }
      scale_ = (greatest - minimum_) / static_cast<float>(kTop);
    }
    const F32 inverse = scale_ == 0 ? 0 : 1 / scale_;
    const I32 invertible = abs(inverse) <= FLT_MAX;
    const F32 factor = invertible ? inverse : 0;
    for (int i = 0; i < F.block_values; ++i) {
      const F32 steps = (values_[i] - minimum_) * factor;
      if constexpr (F.encoding == Encoding::magnitude) {
        // Just under a half, so that ties go away from zero and nothing less does.
        const I32 half = as<I32>(splat(0x1.fffffep-2F)) | (as<I32>(steps) & INT32_MIN);
        codes_[i] = truncate(steps + as<F32>(half));
      } else {
        const I32 code = truncate(steps + (F.zero + 0.5F));
        codes_[i] = (code < kTop ? code : kTop) & invertible;
      }
    }
  }

  void quantize_fitted() {
    const F32 greatest = peak();
    const I32 empty = abs(greatest) < 1e-15F;
    const F32 inverse = empty ? 0 : 1 / (greatest / F.levels.front());
    F32 numerator{};
    F32 denominator{};
    for (int i = 0; i < F.block_values; ++i) {
      const F32 value = values_[i] * inverse;
      const F32 level = choose_level(i, [&](size_t below) KVATTN_LAMBDA {
        return value - F.levels[below] >= F.levels[below + 1] - value;
      });
      const F32 weighted = values_[i] * values_[i] * level;
      numerator += weighted * values_[i];
      denominator += weighted * level;
    }
    scale_ = denominator > 0 && !empty ? numerator / denominator : 0;
  }

  void quantize_rotated() {
    const F32 original = length();
    const F32 inverse = original > 1e-10F ? 1 / original : 0;
    for (F32& value : values_) value *= inverse;
    rotate(values_.data(), Direction::forward);
    for (int i = 0; i < F.block_values; ++i) {
      values_[i] = choose_level(
          i, [&](size_t below) KVATTN_LAMBDA { return F.thresholds[below] <= values_[i]; });
    }
    scale_ = original / length();
  }

  // Sets a code to the number of levels that its value is past, and returns its level.
  template <class IsPast>
  KVATTN_INLINE F32 choose_level(int index, IsPast is_past) {
    I32 code{};
    F32 level = splat(F.levels.front());
    unroll<F.levels.size() - 1>([&](size_t below) KVATTN_LAMBDA {
      const I32 past = is_past(below);
      code = past ? code + 1 : code;
      level = past ? splat(F.levels[below + 1]) : level;
    });
    codes_[index] = code;
    return level;
  }

  std::array<F32, F.block_values> values_;
  std::array<I32, F.block_values> codes_;
  F32 scale_{}, minimum_{};
};

template <const Format& F>
void encode_blocks(const float* values, int count, std::byte* const* out) {
  BlockEncoder<F>(values).write_to(count, out);
}

}  // namespace
}  // namespace kvattn::cpu
