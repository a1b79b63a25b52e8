// How the attention kernel cuts its work, for one shape.
#pragma once

#include <optional>

#include "backends/gpu/attention.h"
#include "backends/gpu/shader_blocks.h"

namespace kvattn::metal {

inline constexpr int kLanes = 32;  // in a wave, which Metal calls a SIMD-group
inline constexpr int kBlock = 8;   // the side of a matrix

// What the kernels' arrays have room for.
inline constexpr int kSpan = 8192;
inline constexpr int kMostDimBlocks = 16, kMostTileBlocks = 4, kMostSlots = 4;
inline constexpr int kNotesBytes = 2192, kRowTermsBytes = 40;

// The function constants of kernels/constants.h, in order.
struct Constants {
  int32_t row_waves, dim_waves;  // share out the rows, and the head's dimensions
  int32_t key_size, value_size;
  int32_t key_blocks, value_blocks;  // of one wave
  int32_t half_keys, float_keys;     // in a tile of f16, or 0 if there are none; and in one of f32
  int32_t mask_format;               // 0 if there is no mask
  int32_t has_cap, has_alibi;
  int32_t terms_at, reference_at, exchange_at, tile_at;  // in threadgroup memory, after the notes
  gpu::ShaderFormat key, value;                          // or what is converted from and to

  bool operator==(const Constants&) const = default;
};

struct Tiling {
  Constants constants;
  int group_bytes;
  bool is_exact, is_decode;

  [[nodiscard]] int threads() const { return constants.row_waves * constants.dim_waves * kLanes; }
  bool operator==(const Tiling&) const = default;
};

enum class Tiles { halves, floats };

// Nothing if such tiles are not meant for this problem, or cannot fit.
std::optional<Tiling> choose_tiling(Tiles tiles, const Problem& problem, int group_bytes);

gpu::AttentionKernel describe(const Tiling& tiling, int cores);

}  // namespace kvattn::metal
