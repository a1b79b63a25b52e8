// Both products in bytes, straight from a page in a uniform format. A field is already a vector of
// a Tile's words, and there is no scale inside a sum, so nothing is unpacked but the scales.
#pragma once

#include "backends/cpu/kernels/accumulate.h"
#include "backends/cpu/kernels/interleaved.h"

namespace kvattn::cpu {
namespace {

// A strip whose halves are 16 keys apart. A step takes two chunks.
template <int Bits>
struct KeyCodes {
  std::array<const std::byte*, 2> chunks;
  const std::byte* last;

  template <int Word>
  [[nodiscard]] KVATTN_INLINE F32 word(int half) const {
    return as<F32>(half == 0 ? load_field<Bits, Word % 4 * 2>(chunks[Word / 4])
                             : load_field<Bits, Word % 4 * 2 + 1>(chunks[Word / 4]));
  }
  KVATTN_INLINE void advance() {
    chunks[0] += 2 * Bits * kPlaneBytes;
    chunks[1] = std::min(chunks[0] + Bits * kPlaneBytes, last);
  }
};

// Takes `count` rows, which is a multiple of Rows.
template <int Bits, class Dots, int Rows>
[[gnu::noinline]] void score_interleaved_rows(const ScoreJob& job, int first_row, int count) {
  const CacheRows keys = job.keys.cache;
  const ptrdiff_t stride = job.layout.row_stride();
  const ptrdiff_t words = job.layout.words;

  for (ptrdiff_t first = job.range.begin; first < job.range.end; first += kBlockKeys) {
    for (ptrdiff_t lane = 0; lane < 16; lane += kLanes) {
      const auto chunk = [&](ptrdiff_t dimension) KVATTN_LAMBDA {
        return chunk_at<Bits>(block_at(keys, first), keys.size, dimension, lane);
      };
      const KeyCodes<Bits> codes{{chunk(0), chunk(kChunkSize)}, chunk(keys.size)};
      const float* scales = job.keys.tile->scales + first + lane;
      for (ptrdiff_t row = first_row; row < first_row + count; row += Rows) {
        job.prefetcher.advance(Dots::kCost * 2 * Rows * words);
        const float* queries = opaque(job.queries + row * stride);
        const auto sums = multiply<Dots, Rows>(queries, stride, codes, words);
        float* scores = opaque(job.scores + row * kTileKeys + first + lane);
        unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
          const float* terms = queries + n / 2 * stride + words;
          const F32 sum = mul_add(to_float(sums[n / 2][n % 2]), splat(terms[0]), splat(terms[1]));
          float* to = scores + n / 2 * kTileKeys + n % 2 * 16;
          store(to, mul_add(sum, load(scales + n % 2 * 16), job.adds ? load(to) : F32{}));
        });
      }
    }
  }
}

template <int Bits, class Dots>
void score_interleaved(const ScoreJob& job) {
  for_row_shares<kMaxRows>(job.rows, [&](auto rows, int first, int count) KVATTN_LAMBDA {
    float reach = 0;
    for (ptrdiff_t row = first; row < first + count; ++row) {
      const float* terms = job.queries + row * job.layout.row_stride() + job.layout.words;
      reach = std::max(reach, read<QueryTerms>(terms).reach);
    }
    choose_width<Dots>(reach * ((1 << Bits) - 1) <= INT16_MAX, [&](auto dots) KVATTN_LAMBDA {
      score_interleaved_rows<Bits, decltype(dots), decltype(rows)::value>(job, first, count);
    });
  });
}

// The strips of V, for an Accumulator. A step takes a block.
template <int Bits>
class ValueCodes {
  static constexpr int kTop = (1 << Bits) - 1;
  // Where sums pass through int16, large codes would overflow it too soon.
  static constexpr int kCentre = kTop > kMaxByteLevel / 2 ? (kTop + 1) / 2 : 0;

 public:
  static constexpr int kLimit = kCentre == 0 ? kTop : kCentre;
  static constexpr int kNarrowLimit = kLimit;
  template <class Dots>
  static constexpr bool kIsShifted = true;
  static constexpr float shift(const BlockLevels& /*levels*/) { return kCentre - kTop / 2.0F; }

  KVATTN_INLINE static ValueCodes strip(const Tile& /*tile*/, const CacheRows& rows,
                                        ptrdiff_t dimension, size_t first_word) {
    const std::byte* block = block_at(rows, 4 * static_cast<ptrdiff_t>(first_word));
    ValueCodes codes;
    for (int half = 0; half < 2; ++half, dimension += kLanes)
      codes.chunks_[half] = chunk_at<Bits>(block, rows.size, dimension, dimension & 15);
    codes.stride_ = kBlockKeys * rows.token_stride;
    return codes;
  }

  template <int Word>
  [[nodiscard]] KVATTN_INLINE F32 word(int half) const {
    // Below 16 lanes, both halves are in one chunk.
    const std::byte* chunk = kLanes == 16 ? chunks_[half] : chunks_[0] + half * sizeof(F32);
    return as<F32>(as<U8>(load_field<Bits, Word>(chunk)) - static_cast<uint8_t>(kCentre));
  }
  KVATTN_INLINE void advance() {
    for (const std::byte*& chunk : chunks_) chunk += stride_;
  }

 private:
  std::array<const std::byte*, 2> chunks_{};
  ptrdiff_t stride_ = 0;
};

}  // namespace
}  // namespace kvattn::cpu
