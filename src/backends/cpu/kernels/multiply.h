// The microkernel of both products, and Q times a Tile of K. The microkernel takes a few rows times
// one strip, with the rows' words broadcast. Scales and minima are applied outside its sums.
//
// An arithmetic is a Dots, from the instruction set's header; simd/vectors.h says what that has.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

struct FloatDots : DotsBase {
  using Sum = F32;
  static constexpr int kValues = 1, kCost = 2;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<F32, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    for_each_product<Rows>(
        rows, stride, strip,
        [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
          sums[row][half] = mul_add(levels, splat_word<word>(own), sums[row][half]);
        });
  }
};

// Two vectors of sums for each of this many rows fill half the registers.
inline constexpr int kMaxRows = kRegisters / 4;

// sums[row][lane of the strip] = the sum over `words` words of rows[row] times the strip
template <class Dots, int Rows>
KVATTN_INLINE auto multiply(const float* rows, ptrdiff_t stride, auto strip, ptrdiff_t words) {
  Sums<typename Dots::Sum, Rows> sums{};
  const float* end = rows + words;
  do {
    Dots::template step<Rows>(sums, rows, stride, strip);
    rows = opaque(rows + kStepWords);
    next_step(strip);
  } while (rows != end);
  Dots::template finish<Rows>(sums);
  return sums;
}

// Calls run(dots) with Dots::Narrow if there is one and the operands suit it, and else with Dots.
template <class Dots, class Run>
KVATTN_INLINE void choose_width(bool is_narrow, Run run) {
  if constexpr (!std::is_void_v<typename Dots::Narrow>) {
    if (is_narrow) return run(typename Dots::Narrow{});
  }
  run(Dots{});
}

inline QueryErrors copy_query(const KeyPipeline& /*pipeline*/, const float* row, int padded,
                              float scale, QueryLayout /*layout*/, float* out) {
  std::memcpy(out, row, sizeof(float) * padded);
  write(out + padded, QueryTerms{.step = scale});
  return {};
}

inline void multiply_by_key(const float* rows, int count, int padded, const float* key, float scale,
                            float* products) {
  for (int row = 0; row < count; ++row, rows += padded) {
    VectorPair sums{};
    for (int i = 0; i < padded; i += 2 * kLanes) {
      sums = {mul_add(load(rows + i), load(key + i), sums[0]),
              mul_add(load(rows + i + kLanes), load(key + i + kLanes), sums[1])};
    }
    products[row] = across<add>(sums[0] + sums[1])[0] * scale;
  }
}

// Starts the scores with each block's minimum times its sum of Q.
inline void score_minima(const ScoreJob& job) {
  const Tile& tile = *job.keys.tile;
  for (int row = 0; row < job.rows; ++row) {
    const float* terms = job.queries + row * job.layout.row_stride() + job.layout.words;
    for (int64_t key = job.range.begin; key < job.range.end; key += 4 * kLanes) {
      Quad sums{};
      for (int block = 0; block < tile.blocks; ++block) {
        const F32 sum = splat(read<QueryTerms>(terms + kQueryTerms * block).sum);
        for (int i = 0; i < 4; ++i)
          sums[i] = mul_add(load(tile.minima + block * kTileKeys + key + i * kLanes), sum, sums[i]);
      }
      for (int i = 0; i < 4; ++i) store(job.scores + row * kTileKeys + key + i * kLanes, sums[i]);
    }
  }
}

// Takes `count` rows, which is a multiple of Rows.
template <class Dots, int Rows>
[[gnu::noinline]] void score_tile_rows(const ScoreJob& job, int first_row, int count) {
  const Tile tile = *job.keys.tile;
  const ptrdiff_t stride = job.layout.row_stride();
  // In bytes a block always has kStepWords words. Knowing that saves a pass over the sums.
  const ptrdiff_t block_words = Dots::kValues == 4 ? kStepWords : tile.strip_words / tile.blocks;
  const bool has_scores = job.adds || tile.minima != nullptr;
  for (ptrdiff_t key = job.range.begin; key < job.range.end; key += kStrip) {
    for (ptrdiff_t row = first_row; row < first_row + count; row += Rows) {
      job.prefetcher.advance(Dots::kCost * 2 * Rows * tile.strip_words);
      const float* queries = opaque(job.queries + row * stride);
      const float* terms = queries + tile.strip_words;
      const float* strip = opaque(tile.words + key * tile.strip_words);
      const float* scales = opaque(tile.scales + key);
      float* scores = opaque(job.scores + row * kTileKeys + key);
      if (Dots::kValues < 4 && tile.blocks == 1 && !has_scores) {  // with no totals to spill
        const auto sums = multiply<Dots, Rows>(queries, stride, strip, block_words);
        const VectorPair scale = load_pair(scales);
        unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
          store(scores + n / 2 * kTileKeys + n % 2 * kLanes,
                to_float(sums[n / 2][n % 2]) * terms[n / 2 * stride] * scale[n % 2]);
        });
        continue;
      }
      const float* end = terms;
      std::array<VectorPair, Rows> totals{};
      if (has_scores)
        unroll<Rows>([&](int i) KVATTN_LAMBDA { totals[i] = load_pair(scores + i * kTileKeys); });
      do {
        const auto sums = multiply<Dots, Rows>(queries, stride, strip, block_words);
        const VectorPair scale = load_pair(scales);
        unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
          const F32 sum = to_float(sums[n / 2][n % 2]);
          const F32 step = splat(terms[n / 2 * stride]);
          const F32 offset = splat(terms[n / 2 * stride + 1]);
          F32& total = totals[n / 2][n % 2];
          total = mul_add(Dots::kBiasesLevels ? mul_add(sum, step, offset) : sum * step,
                          scale[n % 2], total);
        });
        queries += block_words;
        strip += block_words * kStrip;
        terms += kQueryTerms;
        scales += kTileKeys;
      } while (queries != end);
      unroll<2 * Rows>([&](int n) KVATTN_LAMBDA {
        store(scores + n / 2 * kTileKeys + n % 2 * kLanes, totals[n / 2][n % 2]);
      });
    }
  }
}

template <class Dots>
void score_tile(const ScoreJob& job) {
  if (job.keys.tile->minima != nullptr && !job.adds) score_minima(job);
  for_row_shares<kMaxRows>(job.rows, [&](auto rows, int first, int count) KVATTN_LAMBDA {
    score_tile_rows<Dots, rows>(job, first, count);
  });
}

}  // namespace
}  // namespace kvattn::cpu
