// The attention kernels that exist: how each cuts its work, and lays out its shared memory.
// The planner and the kernels both read this.
#pragma once

#include <array>

#include "core/integers.h"

namespace kvattn::simt {

// By matrix instruction. `tiled` has none, and multiplies in f32.
enum class Family { wgmma, mma, wmma11, wmma12, mfma, tiled };

constexpr const char* name_of(Family family) {
  return std::array{"wgmma", "mma", "wmma11", "wmma12", "mfma", "tiled"}[static_cast<int>(family)];
}

constexpr bool is_nvidias(Family family) {
  return family == Family::wgmma || family == Family::mma;
}

// Whether a device that has the first family has the second too.
constexpr bool includes(Family best, Family other) {
  return other == best || other == Family::tiled || (best == Family::wgmma && other == Family::mma);
}

// How K and V reach the products: through decoded tiles in shared memory (kernels/attention.h), or
// decoded straight to registers (kernels/decode.h).
enum class Path { tiles, direct };

inline constexpr int kBlock = 16;  // products are of blocks with this many columns, and this depth
inline constexpr int kRun = 32;    // neighbouring values that share a scale in every block format
inline constexpr int kRowTermsBytes = 48;

// A group of threads attends for rows() rows, a tile of keys at a time. Its waves lie along three
// axes: they share out the rows, a tile's keys, and the head's dimensions.
struct Tiling {
  Family family;
  int size;  // smaller heads are padded with zeros
  int keys;
  int row_waves = 1, key_waves = 1, dim_waves = 1;
  int row_blocks = 1;           // of one wave
  bool shared_queries = false;  // if Q does not fit in registers
  Path path = Path::tiles;

  [[nodiscard]] constexpr bool is_direct() const { return path == Path::direct; }
  [[nodiscard]] constexpr int block_rows() const { return is_direct() ? 8 : kBlock; }
  // As many threads again then decode the tiles; see kernels/specialized.h.
  [[nodiscard]] constexpr bool is_specialized() const { return family == Family::wgmma; }
  [[nodiscard]] constexpr int teams() const { return is_specialized() ? 2 : 1; }
  [[nodiscard]] constexpr int lanes() const { return family == Family::mfma ? 64 : 32; }
  [[nodiscard]] constexpr int waves() const { return row_waves * key_waves * dim_waves; }
  [[nodiscard]] constexpr int threads() const { return teams() * waves() * lanes(); }
  [[nodiscard]] constexpr int rows() const { return row_waves * row_blocks * block_rows(); }
  [[nodiscard]] constexpr bool is_decode() const { return row_waves == 1; }
  // How many groups a multiprocessor's registers must have room for, given those that sums take.
  [[nodiscard]] constexpr int least_groups() const {
    if (!is_direct()) return 1;
    if (row_blocks > 2) return 2;
    return size * row_blocks <= 128 ? 4 : size * row_blocks <= 256 ? 3 : 2;
  }
  // The most keys that a group takes in one launch.
  [[nodiscard]] constexpr int span() const {
    return is_direct() ? 4096 : is_decode() ? 8192 : 32768;
  }

  [[nodiscard]] constexpr bool in_halves() const { return family != Family::tiled; }
  // AMD has no load that transposes, so V is stored that way.
  [[nodiscard]] constexpr bool transposes_values() const {
    return in_halves() && !is_nvidias(family);
  }
  // Whether cache bytes wait in shared memory to be decoded, or else in registers.
  [[nodiscard]] constexpr bool stages() const { return is_nvidias(family); }
  // Of a tile each: one that K and V take turns in, one for each, or two for each.
  [[nodiscard]] constexpr int staging_buffers() const {
    return !stages() ? 0 : is_specialized() ? 4 : is_direct() ? 2 : 1;
  }
  // One wave's share of a tile, and how many of its copies are issued without a branch between.
  [[nodiscard]] constexpr int staged_keys() const { return keys / waves() * teams(); }
  [[nodiscard]] constexpr int copies_together() const {
    return std::clamp(staged_keys() / 4, 1, 4);
  }
  [[nodiscard]] constexpr int element_bytes() const { return in_halves() ? 2 : 4; }
  // In elements. 16 spare bytes put neighbouring rows in different banks.
  [[nodiscard]] constexpr int stride(int elements) const { return elements + 16 / element_bytes(); }
  // The direct path keeps a row of Q as the sum of two, and reads 64 bytes of it at a time.
  [[nodiscard]] constexpr int query_stride() const {
    return is_direct() ? 2 * size + kRun : is_specialized() && shared_queries ? size : stride(size);
  }
};

// The planner takes the first that suits the call and fits the device. A decode tiling suits a call
// whose group of heads has no more rows than it. A prefill tiling has as many rows as the registers
// allow, since each tile is decoded once for all of them.
// clang-format off
inline constexpr std::array kTilings{
    //     family          size keys  waves: rows keys dims   row blocks
    Tiling{Family::mma,      64, 128,        1,   4,   1,     1, true, Path::direct},
    Tiling{Family::mma,      64, 128,        1,   4,   1,     4, true, Path::direct},
    Tiling{Family::mma,     128, 128,        1,   4,   1,     1, true, Path::direct},
    Tiling{Family::mma,     128,  64,        1,   4,   1,     2, true, Path::direct},
    Tiling{Family::mma,     128,  64,        1,   4,   1,     4, true, Path::direct},
    Tiling{Family::mma,     256,  64,        1,   4,   1,     1, true, Path::direct},
    Tiling{Family::mma,     256,  64,        1,   4,   1,     2, true, Path::direct},
    Tiling{Family::mma,     576,  16,        1,   1,   4},
    Tiling{Family::wgmma,    64,  64,        8,   1,   1},
    Tiling{Family::wgmma,   128,  64,        8,   1,   1},
    Tiling{Family::wgmma,   256,  32,        8,   1,   1,     1, true},
    Tiling{Family::mma,      64,  64,        4,   1,   1,     2, true},
    Tiling{Family::mma,     128,  64,        4,   2,   1,     2, true},
    Tiling{Family::mma,     128,  64,        8,   1,   1},
    Tiling{Family::mma,     256,  32,        4,   1,   2},
    Tiling{Family::mma,     576,  16,        2,   1,   4},

    // Both halves of a wave hold all of an operand, so Q takes twice the registers.
    Tiling{Family::wmma11,   64,  64,        8,   1,   1},
    Tiling{Family::wmma11,  128,  32,        8,   1,   1},
    Tiling{Family::wmma11,  256,  32,        8,   1,   2},
    Tiling{Family::wmma11,  576,  16,        2,   1,   4},
    Tiling{Family::wmma11,   64,  64,        1,   4,   1},
    Tiling{Family::wmma11,  128,  32,        1,   2,   2},
    Tiling{Family::wmma11,  256,  16,        1,   1,   4},
    Tiling{Family::wmma11,  576,  16,        1,   1,   9},

    Tiling{Family::wmma12,   64,  64,        8,   1,   1},
    Tiling{Family::wmma12,  128,  32,        8,   1,   1},
    Tiling{Family::wmma12,  256,  32,        8,   1,   2},
    Tiling{Family::wmma12,  576,  16,        2,   1,   4},
    Tiling{Family::wmma12,   64,  64,        1,   4,   1},
    Tiling{Family::wmma12,  128,  32,        1,   2,   2},
    Tiling{Family::wmma12,  256,  16,        1,   1,   4},
    Tiling{Family::wmma12,  576,  16,        1,   1,   9},

    Tiling{Family::mfma,     64,  64,        4,   1,   1,     2},
    Tiling{Family::mfma,    128,  64,        8,   1,   1},
    Tiling{Family::mfma,    256,  32,        8,   1,   1},
    Tiling{Family::mfma,    576,  16,        2,   1,   4},
    Tiling{Family::mfma,     64,  64,        1,   4,   1},
    Tiling{Family::mfma,    128,  64,        1,   4,   1},
    Tiling{Family::mfma,    256,  32,        1,   2,   2},
    Tiling{Family::mfma,    576,  16,        1,   1,   9},

    Tiling{Family::tiled,   128,  16,        4,   1,   2},
    Tiling{Family::tiled,   256,  16,        4,   1,   2},
    Tiling{Family::tiled,   576,  16,        2,   1,   4},
    Tiling{Family::tiled,   128,  16,        1,   1,   4},
    Tiling{Family::tiled,   256,  16,        1,   1,   8},
    Tiling{Family::tiled,   576,  16,        1,   1,  12},
};
// clang-format on

// Offsets in bytes. Parts that are never needed together overlap:
//
//   in halves   | K | V, or the exchange | Q, if shared |
//   in f32      | K or V | the exchange |
//   direct      | Q |
//   specialized | K | V | K | V | Q, if shared |
//
// Q on its way to registers, and the sums on their way out, borrow all of that as `scratch`. On the
// direct path, the sums borrow the staging area.
struct SharedLayout {
  int values = 0, exchange = 0, queries = 0, scratch_bytes = 0, results = 0, result_bytes = 0;
  int terms = 0, seen = 0, open = 0, reference = 0, query_peaks = 0, notes = 0;
  int handoffs = 0, staged_at = 0;
  int staging = 0;  // comes last, since its size follows the formats

  constexpr explicit SharedLayout(const Tiling& tiling) {
    const int row_size = tiling.is_specialized() ? tiling.size : tiling.stride(tiling.size);
    const int key_bytes = tiling.keys * row_size * tiling.element_bytes();
    const int value_bytes = tiling.transposes_values()
                                ? tiling.size * tiling.stride(tiling.keys) * tiling.element_bytes()
                                : key_bytes;
    const int exchange_bytes =
        tiling.dim_waves == 1 ? 0 : tiling.rows() * tiling.keys * tiling.dim_waves * 4;
    values = tiling.in_halves() ? key_bytes : 0;
    exchange = key_bytes;
    const int tiles_end = tiling.is_direct() ? 0
                                             : tiling.teams() * std::max(values + value_bytes,
                                                                         exchange + exchange_bytes);
    queries = tiling.shared_queries ? tiles_end : 0;
    const int query_bytes = tiling.rows() * tiling.query_stride() * tiling.element_bytes();
    scratch_bytes = std::max(tiling.shared_queries ? queries + query_bytes : tiles_end,
                             tiling.is_direct() ? 0 : result_block_bytes(tiling));
    terms = scratch_bytes;
    seen = terms + tiling.rows() * kRowTermsBytes;
    open = seen + tiling.span() / 8;
    reference = open + tiling.span() / 8;
    const int channel_bytes = tiling.is_direct() ? 0 : tiling.size * 2;
    query_peaks = reference + channel_bytes;
    notes = query_peaks + channel_bytes;
    handoffs = notes + 32;
    staged_at = handoffs + (tiling.is_specialized() ? 32 + 2 * (32 + tiling.rows() * 4) : 0);
    staging = staged_at + tiling.staging_buffers() * tiling.keys * 4;
    if (tiling.stages()) staging = static_cast<int>(round_up(staging, 128));
    results = tiling.is_direct() ? staging : 0;
    result_bytes = tiling.is_direct() ? result_block_bytes(tiling) : scratch_bytes;
  }

  // The sums of one block of rows, from all the waves that have some.
  static constexpr int result_block_bytes(const Tiling& tiling) {
    return tiling.key_waves * tiling.block_rows() * (tiling.size + 4) * 4;
  }
};

}  // namespace kvattn::simt
