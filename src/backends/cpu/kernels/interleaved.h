// Reading pages in a uniform format, whose order interleaving.h gives, and their products in f32.
#pragma once

#include "backends/cpu/interleaving.h"
#include "backends/cpu/kernels/multiply.h"

namespace kvattn::cpu {
namespace {

// The block that starts at a key of the tile.
KVATTN_INLINE const std::byte* block_at(const CacheRows& rows, ptrdiff_t key) {
  return rows.tokens[0] + rows.head_offset + key * rows.token_stride;
}

// The lanes of a chunk from `lane` on. Beyond the row, where sums go unused or Q is zero, its last
// chunk repeats.
template <int Bits>
KVATTN_INLINE const std::byte* chunk_at(const std::byte* block, ptrdiff_t size, ptrdiff_t dimension,
                                        ptrdiff_t lane) {
  const size_t chunk = static_cast<size_t>(std::min(dimension, size - 1)) / kChunkSize;
  return block + kScaleBytes + chunk * (Bits * kPlaneBytes) + 4 * lane;
}

// A code in each byte.
template <int Bits, int Field>
KVATTN_INLINE U32 load_field(const std::byte* chunk) {
  constexpr FieldPart kLow = parts_of(Bits, Field)[0];
  constexpr FieldPart kHigh = parts_of(Bits, Field)[1];
  constexpr uint32_t kEachByte = 0x01010101;
  const auto plane = [&](int number) KVATTN_LAMBDA {
    return as<U32>(load(reinterpret_cast<const float*>(chunk + number * kPlaneBytes)));
  };
  const U32 low = plane(kLow.plane) >> kLow.shift & ((1U << kLow.bits) - 1) * kEachByte;
  if constexpr (kHigh.bits == 0) {
    return low;
  } else if constexpr (constexpr int kDown = kHigh.shift - kLow.bits; kDown >= 0) {
    return low | (plane(kHigh.plane) >> kDown & kEachByte << kLow.bits);
  } else {
    return low | (plane(kHigh.plane) << -kDown & kEachByte << kLow.bits);
  }
}

// A level is half of the format's, code - top / 2, so the tile's scales are twice the format's. For
// K, a magnitude is about the length of a key.
template <int Bits, bool IsKeys>
void unpack_interleaved_scales(const UnpackJob& job) {
  const Tile tile = job.tile;
  const float longest = __builtin_sqrtf(static_cast<float>(job.rows.size)) * ((1 << Bits) - 1);
  for (ptrdiff_t first = 0; first < job.rows.count; first += kBlockKeys) {
    const std::byte* block = block_at(job.rows, first);
    unroll<kBlockKeys / kLanes>([&](int i) KVATTN_LAMBDA {
      const F32 marked = load_f16(block + 2 * i * kLanes);
      const F32 scales = abs(marked);
      const F32 lengths = as<I32>(marked) < 0 ? splat(longest) : splat(longest * usual_level(Bits));
      store(tile.scales + first + i * kLanes, scales + scales);
      store(tile.magnitudes + first + i * kLanes, IsKeys ? scales * lengths : scales + scales);
    });
  }
}

// Calls put(field, byte, levels) for all that some lanes of a chunk hold.
template <int Bits, class Put>
KVATTN_INLINE void for_each_level(const std::byte* chunk, Put put) {
  unroll<kFields>([&](auto field) KVATTN_LAMBDA {
    const U32 codes = load_field<Bits, field>(chunk);
    unroll<4>([&](int byte) KVATTN_LAMBDA {
      put(field, byte, to_float(as<I32>(codes >> 8 * byte & 0xFF)) - ((1 << Bits) - 1) / 2.0F);
    });
  });
}

template <int Bits, bool IsKeys>
void unpack_interleaved_f32(const UnpackJob& job) {
  unpack_interleaved_scales<Bits, IsKeys>(job);
  const Tile tile = job.tile;
  // As a Tile has it, with a lane for each `across`.
  const auto place = [&](ptrdiff_t across, ptrdiff_t along) KVATTN_LAMBDA {
    return tile.words + (across / kStrip * tile.strip_words + along) * kStrip + across % kStrip;
  };
  for (ptrdiff_t key = 0; key < job.rows.count; key += kBlockKeys) {
    job.prefetcher.advance(4 * kBlockKeys * job.rows.size / kLanes);
    for (ptrdiff_t dimension = 0; dimension < padded_size(job.rows.size); dimension += kChunkSize) {
      for (ptrdiff_t lane = 0; lane < 16; lane += kLanes) {
        const std::array starts{
            IsKeys ? place(key + lane, dimension) : place(dimension + lane, key),
            IsKeys ? place(key + 16 + lane, dimension) : nullptr};
        for_each_level<Bits>(
            chunk_at<Bits>(block_at(job.rows, key), job.rows.size, dimension, lane),
            [&](int field, int byte, F32 levels) KVATTN_LAMBDA {
              const int along = 4 * (IsKeys ? field / 2 : field) + byte;
              store(starts[IsKeys ? field % 2 : 0] + along * kStrip, levels);
            });
      }
    }
  }
}

template <int Rows>
[[gnu::noinline]] void accumulate_float_rows(const ValueJob& job, int first_row) {
  const Tile tile = *job.values.tile;
  const Range keys = job.range;
  const ptrdiff_t size = padded_size(job.values.cache.size);
  alignas(kCacheLine) std::array<float, Rows * kTileKeys> weights;
  for (ptrdiff_t row = 0; row < Rows; ++row) {
    const float* own = job.weights + (first_row + row) * kTileKeys;
    for (ptrdiff_t key = keys.begin; key < keys.end; key += kLanes)
      store(&weights[row * kTileKeys + key], load(own + key) * load(tile.scales + key));
  }
  for (ptrdiff_t dimension = 0; dimension < size; dimension += kStrip) {
    job.prefetcher.advance(4 * Rows * keys.size());
    const float* strip = tile.words + dimension * tile.strip_words + keys.begin * kStrip;
    const auto products =
        multiply<FloatDots, Rows>(&weights[keys.begin], kTileKeys, strip, keys.size());
    unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
      float* sums = job.sums + (first_row + n / 2) * size + dimension + n % 2 * kLanes;
      store(sums,
            mul_add(load(sums), splat(job.rescales[first_row + n / 2]), products[n / 2][n % 2]));
    });
  }
}

inline void accumulate_float_tile(const ValueJob& job) {
  for_row_shares<4>(job.rows, [&](auto rows, int first, int count) KVATTN_LAMBDA {
    for (int row = first; row < first + count; row += rows) accumulate_float_rows<rows>(job, row);
  });
}

}  // namespace
}  // namespace kvattn::cpu
