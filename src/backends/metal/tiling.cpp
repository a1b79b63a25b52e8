#include "backends/metal/tiling.h"

namespace kvattn::metal {
namespace {

// A wave keeps Q and its sums in registers, and has room for kMostDimBlocks of each.
struct Waves {
  int rows, dims;
};

Waves choose_waves(int64_t rows, int64_t blocks) {
  const auto needed = static_cast<int>(ceil_div(blocks, kMostDimBlocks));
  if (rows <= gpu::kMaxDecodeRows) {
    // There are too few rows to give a tile's decoding enough threads, so dimensions are shared.
    const auto wanted = static_cast<int>(std::min<int64_t>(ceil_div(blocks, 4), 4));
    return {rows <= kBlock ? 1 : 2, std::max(needed, wanted)};
  }
  // A tile is decoded once for all the rows. An M1 gives a thread all 128 registers in groups of up
  // to 384.
  return {needed == 1 ? 8 : needed <= 3 ? 4 : 2, needed};
}

// The others have more range than f16.
bool suits_halves(const Format& format) {
  return format.encoding != Encoding::f32 && format.encoding != Encoding::bf16;
}

int row_values(const Constants& constants) {
  return constants.dim_waves * std::max(constants.key_blocks, constants.value_blocks) * kBlock;
}

// Gives the parts of threadgroup memory their places.
Tiling laid_out(Tiling tiling) {
  Constants& constants = tiling.constants;
  const int rows = constants.row_waves * kBlock;
  const int values = row_values(constants);
  const int keys = std::max(constants.half_keys, constants.float_keys);
  constants.terms_at = kNotesBytes;
  constants.reference_at = constants.terms_at + rows * kRowTermsBytes;
  constants.exchange_at = constants.reference_at + (2 + 4) * values;  // and Q's peaks
  constants.tile_at =
      constants.exchange_at + (constants.dim_waves > 1 ? constants.dim_waves * rows * keys * 4 : 0);
  tiling.group_bytes = constants.tile_at + std::max(constants.half_keys * (2 * values + 16),
                                                    constants.float_keys * (4 * values + 16));
  return tiling;
}

}  // namespace

std::optional<Tiling> choose_tiling(Tiles tiles, const Problem& problem, int group_bytes) {
  const bool in_halves = tiles == Tiles::halves;
  if (in_halves &&
      (problem.exact || !suits_halves(*problem.k.format) || !suits_halves(*problem.v.format)))
    return {};
  const Waves waves = choose_waves(problem.rows_per_group(),
                                   ceil_div(std::max(problem.k.size, problem.v.size), kBlock));
  const auto blocks = [&](const View& cache) {
    return static_cast<int32_t>(ceil_div(cache.size, kBlock * waves.dims));
  };
  Tiling tiling{{.row_waves = waves.rows,
                 .dim_waves = waves.dims,
                 .key_size = static_cast<int32_t>(problem.k.size),
                 .value_size = static_cast<int32_t>(problem.v.size),
                 .key_blocks = blocks(problem.k),
                 .value_blocks = blocks(problem.v),
                 .mask_format = problem.mask ? problem.mask.format->id : 0,
                 .has_cap = problem.softcap != 0 ? 1 : 0,
                 .has_alibi = problem.alibi_max_bias > 0 ? 1 : 0,
                 .key = gpu::for_shaders(*problem.k.format),
                 .value = gpu::for_shaders(*problem.v.format)},
                0,
                problem.exact,
                problem.rows_per_group() <= gpu::kMaxDecodeRows};
  for (int keys = kMostTileBlocks * kBlock; keys >= kBlock; keys /= 2) {
    tiling.constants.half_keys = in_halves ? keys : 0;
    // Starting again in f32 is rare, so it should take no more memory.
    tiling.constants.float_keys = in_halves ? std::max(keys / 2, kBlock) : keys;
    tiling = laid_out(tiling);
    const int units = keys * row_values(tiling.constants) / gpu::kUnit;
    if (tiling.group_bytes <= group_bytes && units <= kMostSlots * tiling.threads()) return tiling;
  }
  return {};
}

gpu::AttentionKernel describe(const Tiling& tiling, int cores) {
  const Constants& constants = tiling.constants;
  const char* arithmetic = constants.half_keys != 0 ? "f16" : "f32";
  const int rows = constants.row_waves * kBlock;
  // Metal does not tell how many groups a core holds. This is what an M1's memory and registers
  // allow.
  const int resident =
      std::max(std::min((60 << 10) / tiling.group_bytes, 512 / tiling.threads()), 1);
  return {.key_arithmetic = arithmetic,
          .value_arithmetic = arithmetic,
          .is_decode = tiling.is_decode,
          .rows = rows,
          .keys = std::max(constants.half_keys, constants.float_keys),
          .size = row_values(constants),
          // Sums take one key after another, and a longer chain would cost `exact` its bound.
          .span = tiling.is_exact ? kSpan / 2 : kSpan,
          .resident_groups = cores * resident,
          // Apple's matrices run on the ordinary arithmetic units.
          .launch_operations = cores * gpu::kUnitPlainOperations};
}

}  // namespace kvattn::metal
