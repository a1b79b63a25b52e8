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

// The same, for four numbers that to_indices has taken from the eight nibbles of a word.
KVATTN_DEVICE Words<2> to_indices(Word nibbles) { return {{nibbles, nibbles >> 16}}; }
KVATTN_DEVICE Word look_up_bytes(Word low, Word high, Word indices) {
  return prmt_unmasked(low, high, indices);
}

// What a wave needs to stage rows of the cache; see kernels/staging.h.
struct AsyncCopies {
  static KVATTN_DEVICE void start_copy(std::byte* to, const std::byte* from, int count) {
    cp_async(to, from, count);
  }
  static KVATTN_DEVICE void commit_copies() { cp_async_commit(); }
  // Until the whole wave can read all but the latest `Pending` commits.
  template <int Pending>
  static KVATTN_DEVICE void wait_for_copies() {
    cp_async_wait<Pending>();
    sync_warp();
  }
  static KVATTN_DEVICE void sync_wave() { sync_warp(); }
};

// Two mma.sync of 16 x 8 make a block. With g = lane / 4 and t = lane % 4, a lane holds rows g and
// g + 8, and columns 2t, 2t + 1, 2t + 8 and 2t + 9, both of sums and of the left operand.
struct Mma : AsyncCopies {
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
};

// Four waves multiply together, each with a block of rows that it holds as Mma does. The other
// operand is a tile in shared memory, in panels of 64 dimensions. Within a panel, a key's row has
// its 16-byte pieces swizzled: piece i lies at i ^ key % 8.
struct Wgmma : Mma {
  static constexpr int kPanel = 64, kKeys = 64, kRowsTogether = 64;

  static KVATTN_DEVICE int offset_in_tile(unsigned key, unsigned dim) {
    return static_cast<int>((dim / kPanel * kKeys + key) * kPanel + (dim % kPanel ^ key % 8 * 8));
  }
  // By each thread that has written to a tile, ahead of the barrier.
  static KVATTN_DEVICE void publish_tile() { fence_proxy_async(); }

  template <size_t DimBlocks>
  static KVATTN_DEVICE void score(const std::array<Rows, DimBlocks>& queries, const Half* keys,
                                  std::array<Sums, kKeys / kBlock>& scores) {
    const uint64_t tile = describe(keys);
    Panel sums;
    wgmma_fence();
    wgmma_m64n64k16<false, false>(queries[0], tile, sums);
    KVATTN_UNROLL
    for (int i = 1; i < int{DimBlocks}; ++i)
      wgmma_m64n64k16<false, true>(queries[i], advanced(tile, 0, i * kBlock), sums);
    wgmma_commit_and_wait();
    for_panel(scores, 0, sums, [](float& score, float& sum) KVATTN_LAMBDA {
      pin(sum);
      score = sum;
    });
  }

  template <size_t DimBlocks>
  static KVATTN_DEVICE void add_values(std::array<Rows, kKeys / kBlock> weights, const Half* values,
                                       std::array<Sums, DimBlocks>& sums) {
    constexpr int kPanels = DimBlocks * kBlock / kPanel;
    const uint64_t tile = describe(values);
    KVATTN_UNROLL
    for (int i = 0; i < kKeys / kBlock * 4; ++i) pin(weights[i / 4][i % 4]);
    std::array<Panel, kPanels> panels;
    KVATTN_UNROLL
    for (int i = 0; i < kPanels; ++i) {
      for_panel(sums, i, panels[i], [](float& sum, float& copy) KVATTN_LAMBDA {
        copy = sum;
        pin(copy);
      });
    }
    wgmma_fence();
    KVATTN_UNROLL
    for (int i = 0; i < kKeys / kBlock * kPanels; ++i) {
      wgmma_m64n64k16<true, true>(weights[i / kPanels],
                                  advanced(tile, i / kPanels * kBlock, i % kPanels * kPanel),
                                  panels[i % kPanels]);
    }
    wgmma_commit_and_wait();
    KVATTN_UNROLL
    for (int i = 0; i < kPanels; ++i) {
      for_panel(sums, i, panels[i], [](float& sum, float& copy) KVATTN_LAMBDA {
        pin(copy);
        sum = copy;
      });
    }
  }

  // Unlike barrier(), this may be reached in different places by different teams.
  static KVATTN_DEVICE void group_barrier(int threads) { bar_sync(0, threads); }
  static KVATTN_DEVICE void team_barrier(int team, int threads) { bar_sync(1 + team, threads); }
  // Each thread of two teams starts with 128.
  template <int Count>
  static KVATTN_DEVICE void set_registers() {
    setmaxnreg<Count, (Count > 128)>();
  }

 private:
  using Panel = std::array<float, kPanel / 2>;

  // In units of 16 bytes: the address, then the step to the next 8 keys. The top bits ask for the
  // swizzle.
  static KVATTN_DEVICE uint64_t describe(const Half* tile) {
    return uint64_t{1} << 62 | uint64_t{kPanel} << 32 | uint64_t{1} << 16 |
           shared_address(tile) / 16;
  }
  static KVATTN_DEVICE uint64_t advanced(uint64_t tile, int key, int dim) {
    return (tile & ~uint64_t{UINT32_MAX}) |
           (static_cast<Word>(tile) + offset_in_tile(key, dim) / 8);
  }

  // Pairs a panel's four blocks of sums with the instruction's registers.
  template <class Blocks, class Visit>
  static KVATTN_DEVICE void for_panel(Blocks& blocks, int panel, Panel& flat, Visit visit) {
    KVATTN_UNROLL
    for (int i = 0; i < kPanel / 2; ++i)
      visit(blocks[4 * panel + i / 8][i / 2 % 2][i / 4 % 2 * 2 + i % 2], flat[i]);
  }
};

// For the decode kernel, products are taken transposed, so that a block has only 8 rows. A lane
// holds rows 2t and 2t + 1 of the sums, and columns g and g + 8.
struct TransposedMma : AsyncCopies {
  using Element = Half;
  static constexpr int kLanes = 32, kRows = 2, kColumns = 2;
  using Sums = LaneSums<kRows, kColumns>;
  using Rows = Words<2>;  // row g, at depths 2t and 2t + 1, and then 2t + 8 and 2t + 9
  using Columns =
      Words<4>;  // columns g and g + 8 at the first two of those, and then at the others

  static KVATTN_DEVICE int row(int lane, int i) { return lane % 4 * 2 + i; }
  static KVATTN_DEVICE int column(int lane, int i) { return lane / 4 + 8 * i; }

  template <class Combine>
  static KVATTN_DEVICE float across_row(float value, Combine combine) {
    KVATTN_UNROLL
    for (int lanes = 4; lanes < kLanes; lanes *= 2)
      value = combine(value, shuffle_xor(value, lanes));
    return value;
  }
  // A bit for each lane.
  static KVATTN_DEVICE Word vote(bool holds) { return ballot(holds); }

  static KVATTN_DEVICE Rows to_rows(const Sums& sums, int /*lane*/) {
    return {{movmatrix(pack_halves(sums[0][0], sums[1][0])),
             movmatrix(pack_halves(sums[0][1], sums[1][1]))}};
  }

  static KVATTN_DEVICE void multiply(const Rows& rows, const Columns& columns, Sums& sums) {
    const auto result =
        mma_m16n8k16(columns, rows, {sums[0][0], sums[1][0], sums[0][1], sums[1][1]});
    sums = {{{result[0], result[2]}, {result[1], result[3]}}};
  }
};

template <>
struct MatrixOf<Family::wgmma> {
  using Type = Wgmma;
};
template <>
struct MatrixOf<Family::mma> {
  using Type = Mma;
};
template <>
struct MatrixOf<Family::mma, Path::direct> {
  using Type = TransposedMma;
};

}  // namespace
}  // namespace kvattn::simt
