// What the kernels need, made from NVIDIA's instructions.
#pragma once

#include "backends/simt/vocabulary.h"

namespace kvattn::simt {
namespace {

inline constexpr bool kLoadsNeedAlignment = true;

// From any even address.
template <int Count>
KVATTN_DEVICE Words<Count> load_words(const std::byte* from) {
  Words<Count> words;
  KVATTN_UNROLL
  for (int i = 0; i < Count; ++i)
    words[i] = prmt(load<Half>(from + 4 * i), load<Half>(from + 4 * i + 2), 0x5410);
  return words;
}

// Bytes 0 to 3 are those of `low`, and 4 to 7 those of `high`.
template <int A, int B, int C, int D>
KVATTN_DEVICE Word pick_bytes(Word low, Word high) {
  return prmt(low, high, A | B << 4 | C << 8 | D << 12);
}

// The same, for the numbers in the bytes of `indices`.
KVATTN_DEVICE Word look_up_bytes(Word low, Word high, Word indices) {
  return prmt(low, high, prmt(indices | indices >> 4, 0, 0x4420));
}

// Two mma.sync of 16 x 8 make a block. With g = lane / 4 and t = lane % 4, a lane holds rows g and
// g + 8, and columns 2t, 2t + 1, 2t + 8 and 2t + 9, both of sums and of the left operand.
struct Mma {
  using Element = Half;
  static constexpr int kLanes = 32, kRows = 2, kColumns = 4;
  using Sums = LaneSums<kRows, kColumns>;
  using Rows = Words<4>;
  using Columns = Words<4>;

  static KVATTN_DEVICE int row(int lane, int i) { return lane / 4 + 8 * i; }
  static KVATTN_DEVICE int column(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 2 * 8; }

  template <class Combine>
  static KVATTN_DEVICE float across_row(float value, Combine combine) {
    value = combine(value, shuffle_xor(value, 1));
    return combine(value, shuffle_xor(value, 2));
  }

  static KVATTN_DEVICE Rows load_rows(const Half* block, int stride, int lane) {
    return ldmatrix_x4<false>(block + lane % 16 * stride + lane / 16 * 8);
  }
  static KVATTN_DEVICE Rows to_rows(const Sums& sums, int /*lane*/) {
    return {{pack_halves(sums[0][0], sums[0][1]), pack_halves(sums[1][0], sums[1][1]),
             pack_halves(sums[0][2], sums[0][3]), pack_halves(sums[1][2], sums[1][3])}};
  }
  static KVATTN_DEVICE Rows spread(const Rows& rows) { return rows; }

  static KVATTN_DEVICE Columns load_keys(const Half* block, int stride, int lane) {
    return ldmatrix_x4<false>(block + (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * 8);
  }
  static KVATTN_DEVICE Columns load_values(const Half* block, int stride, int lane) {
    return ldmatrix_x4<true>(block + lane % 16 * stride + lane / 16 * 8);
  }

  static KVATTN_DEVICE void multiply(const Rows& rows, const Columns& columns, Sums& sums) {
    KVATTN_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const auto result = mma_m16n8k16(rows, {{columns[i], columns[i + 1]}},
                                       {sums[0][i], sums[0][i + 1], sums[1][i], sums[1][i + 1]});
      sums[0][i] = result[0];
      sums[0][i + 1] = result[1];
      sums[1][i] = result[2];
      sums[1][i + 1] = result[3];
    }
  }

  template <int Bytes>
  static KVATTN_DEVICE void start_copy(std::byte* to, const std::byte* from, int count) {
    cp_async<Bytes>(to, from, count);
  }
  // Until the whole wave's copies can be read.
  static KVATTN_DEVICE void wait_for_copies() {
    cp_async_wait_all();
    sync_warp();
  }
};

template <>
struct MatrixOf<Family::mma> {
  using Type = Mma;
};

}  // namespace
}  // namespace kvattn::simt
