// Formats and arguments as the shaders take them.
#pragma once

#include "backends/gpu/arguments.h"

namespace kvattn::vulkan {

struct ShaderPlane {
  int32_t offset, bits, split_halves;

  bool operator==(const ShaderPlane&) const = default;
};

struct ShaderFormat {
  int32_t id, encoding, block_values, block_bytes, minimum_offset, zero, level_count;
  ShaderPlane low, high;

  bool operator==(const ShaderFormat&) const = default;
};

constexpr ShaderFormat for_shaders(const Format& format) {
  const auto plane = [](const Plane& given) {
    return ShaderPlane{given.offset, given.bits, given.packing == Packing::split_halves ? 1 : 0};
  };
  return {format.id,
          static_cast<int32_t>(format.encoding),
          format.block_values,
          format.block_bytes(),
          format.minimum_offset,
          format.zero,
          static_cast<int32_t>(format.levels.size()),
          plane(format.low),
          plane(format.high)};
}

struct AttentionBlock {
  gpu::AttentionArguments call;
  std::array<float, 16> key_levels, value_levels;
};

struct ShaderCodec {
  ShaderFormat format;
  std::array<float, 16> levels, thresholds;
};

struct ConvertBlock {
  gpu::Conversion conversion;
  ShaderCodec from, to;
};

// What the shaders take for granted. A change here needs the same change there.
static_assert(sizeof(AttentionBlock) == 712 && sizeof(ConvertBlock) == 1512 &&
              sizeof(gpu::MergeSplitsArguments) == 176 && sizeof(gpu::CheckArguments) == 120 &&
              sizeof(gpu::MergePartsArguments) == 2712 && sizeof(gpu::Fault) == 56);
static_assert(static_cast<int>(Encoding::magnitude) == 3 &&
              static_cast<int>(Encoding::rotated) == 7);
static_assert(std::ranges::all_of(kFormats, [](const Format* format) {
  return format->levels.size() <= 16 && format->high.bits <= 1 && format->block_bytes() % 2 == 0 &&
         format->low.offset % 2 == 0 && format->high.offset % 2 == 0;
}));

}  // namespace kvattn::vulkan
