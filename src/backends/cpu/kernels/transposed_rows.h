// The bytes of kLanes cache rows, whatever their format, as words with a lane for each row.
#pragma once

#include "backends/cpu/kernels/blocks.h"

namespace kvattn::cpu {
namespace {

class TransposedRows {
 public:
  // The floats that rows of so many bytes need. That is an even number, and at least 16.
  static constexpr int size_for(int bytes) {
    return static_cast<int>(round_up(bytes + 2, kStep)) / 4 * kLanes;
  }

  KVATTN_INLINE explicit TransposedRows(float* words) : words_(words) {}

  // Reads nothing beyond the rows' ends.
  void fill(const std::byte* const* rows, int64_t offset, int bytes) const {
    int at = 0;
    for (; at + kStep <= bytes; at += kStep, rows = opaque(rows))
      put_square(at, [&](int row) KVATTN_LAMBDA { return read<F32>(rows[row] + offset + at); });
    if constexpr (kHasPartialLoads) {
      if (bytes - at > 16) {
        put_square(at, [&](int row) KVATTN_LAMBDA {
          return load_part(rows[row] + offset + at, bytes - at);
        });
        return;
      }
    }
    for (; at + 4 <= bytes; at += 16) {
      at = std::min(at, (bytes - 16) & ~3);
      put(at, gather_quad(opaque(rows), offset + at));
    }
    if (at < bytes)
      put(at, std::array{as<F32>(as<U32>(gather_quad(rows, offset + bytes - 16)[3]) >> 16)});
  }

  // From an even offset on.
  template <int Words>
  [[nodiscard]] KVATTN_INLINE std::array<F32, Words> words_at(unsigned offset) const {
    const float* from = words_ + offset / 4 * kLanes;
    std::array<F32, Words> words;
    unroll<Words>([&](int i) KVATTN_LAMBDA { words[i] = load(from + i * kLanes); });
    if (offset % 4 == 0) return words;
    unroll<Words>([&](int i) KVATTN_LAMBDA {
      words[i] = as<F32>(as<U32>(words[i]) >> 16 | read<U32>(from + (i + 1) * kLanes) << 16);
    });
    return words;
  }

  [[nodiscard]] KVATTN_INLINE F32 f16_at(unsigned offset) const {
    return low_f16(read<U32>(words_ + offset / 4 * kLanes) >>
                   splat(static_cast<int32_t>(offset % 4 * 8)));
  }

 private:
  static constexpr int kStep = sizeof(F32);

  template <size_t Words>
  KVATTN_INLINE void put(int at, const std::array<F32, Words>& words) const {
    float* to = words_ + at / 4 * kLanes;
    unroll<Words>([&](int i) KVATTN_LAMBDA { store(to + i * kLanes, words[i]); });
  }

  template <class Load>
  KVATTN_INLINE void put_square(int at, Load load_row) const {
    Square square;
    unroll<kLanes>([&](int row) KVATTN_LAMBDA { square[row] = load_row(row); });
    transpose(square);
    put(at, square);
  }

  float* words_;
};

}  // namespace
}  // namespace kvattn::cpu
