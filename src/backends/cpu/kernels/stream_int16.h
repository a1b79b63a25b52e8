// Decode kernels for block formats. Codes go from the cache into int16 multiplies as they are;
// scales and minima are applied outside the sums.
#pragma once

#include "backends/cpu/kernels/blocks.h"
#include "backends/cpu/kernels/panel_int16.h"
#include "backends/cpu/kernels/stream.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kShortVectors = std::tuple_size_v<Shorts>;
inline constexpr int kMaxBlocks = 1024 / kGroup;

// A lane sums at most four products of a group, or one per key of a tile.
inline constexpr int kKeyLevelLimit = 16383;
inline constexpr int kValueLevelLimit = 1023;
static_assert(4.0 * kKeyLevelLimit * kWeightLimit < 0x1p31);
static_assert(1.0 * kStreamKeys * kValueLevelLimit * kWeightLimit < 0x1p31);

// out: [padded] int16, then for each group the mean over lanes of its sums, which meets a
// block's minimum. That may be far larger than the scale, so these sums are of unrounded values.
inline float quantize_query(const float* row, int padded, float* out) {
  const F32 peak = greatest_magnitude(row, padded) + kTiny;
  const F32 scale = kWeightLimit / peak;
  for (int group = 0; group < padded / kGroup; ++group) {
    F32 sum{};
    for (int i = group * kGroup; i < (group + 1) * kGroup; i += 2 * kLanes) {
      const PanelVectors steps{load(row + i) * scale, load(row + i + kLanes) * scale};
      store(out + i / 2, as<F32>(round_to_shorts(steps[0], steps[1])));
      sum += steps[0] + steps[1];
    }
    out[padded / 2 + group] = across<add>(sum)[0] / kLanes;
  }
  return peak[0] / kWeightLimit;
}

// Adds one block's share of each row's score, spread over the lanes.
template <const Format& F, int Rows>
KVATTN_INLINE void score_block(const std::byte* block, F32 scale, const float* queries,
                               ptrdiff_t stride, std::array<F32, Rows>& sums) {
  KVATTN_UNROLL
  for (int group = 0; group < Blocks<F>::kGroups; ++group) {
    const Shorts levels = Blocks<F>::template shorts<kKeyLevelLimit>(block, group);
    KVATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const float* query = queries + row * stride + group * kGroup / 2;
      I32 sum = dot(levels[0], read<I16>(query));
      if constexpr (kShortVectors == 2)
        sum = dot_add(levels.back(), read<I16>(query + kLanes), sum);
      sums[row] = mul_add(to_float(sum), scale, sums[row]);
    }
  }
}

// Returns the sum of the squared scales that it met.
template <const Format& F, int Rows>
float score_block_rows(const StreamScores& job, int first_row) {
  using B = Blocks<F>;
  const CacheRows keys = job.keys;
  const ptrdiff_t size = keys.size;
  const float* queries = job.queries + first_row * size;
  Prefetcher prefetcher(keys, first_row);
  F32 squares{};
  for (int first = 0; first < keys.count; first += kLanes) {
    std::array<Square, Rows> partial;
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::byte* block = keys.tokens[first + lane] + keys.head_offset;
      std::array<F32, Rows> sums{};
      ptrdiff_t i = 0;
      do {
        prefetcher.advance<B::kBytes>();
        const F32 scale = splat_f16(block);
        squares = mul_add(scale, scale, squares);
        score_block<F, Rows>(block, scale, queries + i, size, sums);
        if constexpr (F.has_minimum()) {
          static_assert(B::kGroups == 1 && !B::kFineLevels);
          const F32 minimum = splat_f16(block + F.minimum_offset);
          const float* group_sums = queries + size / 2 + static_cast<size_t>(i) / (kGroup / 2);
          KVATTN_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row] = mul_add(minimum, splat(group_sums[row * size]), sums[row]);
        }
        block += B::kBytes;
        i += F.block_values / 2;
      } while (i < size / 2);
      KVATTN_UNROLL
      for (int row = 0; row < Rows; ++row) partial[row][lane] = sums[row];
    }
    KVATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store(job.scores + (first_row + row) * kStreamKeys + first,
            sum_each(partial[row].data()) * B::short_step(kKeyLevelLimit));
    }
  }
  return squares[0];
}

template <const Format& F>
float score_blocks(const StreamScores& job) {
  float squares = 0;
  for_row_chunks(job.rows,
                 [&](auto rows, int first) { squares = score_block_rows<F, rows>(job, first); });
  const auto keys = static_cast<float>(round_up(job.keys.count, kLanes));
  return __builtin_sqrtf(squares / keys * F.block_values) * Blocks<F>::greatest_level() / 2;
}

using KeyFloats = std::array<float, kStreamKeys>;
using KeyWords = std::array<float, kStreamKeys / 2>;  // int16 weights, two keys to a word

// The scales and minima of a tile's V rows, with a lane for each key.
template <const Format& F>
struct TileScales {
  std::array<KeyFloats, kMaxBlocks> scales;
  std::array<KeyFloats, F.has_minimum() ? kMaxBlocks : 0> minima;
  KeyFloats peaks;  // the greatest magnitude among a key's scales
  int keys;         // padded to whole vectors of int16

  KVATTN_INLINE explicit TileScales(const CacheRows& rows)
      : keys(static_cast<int>(round_up(rows.count, 2 * kLanes))) {
    const int blocks = rows.size / F.block_values;
    gather(rows, blocks, 0, scales.data());
    if constexpr (F.has_minimum()) gather(rows, blocks, F.minimum_offset, minima.data());
    for (int key = 0; key < keys; key += kLanes) {
      F32 peak{};
      for (int block = 0; block < blocks; ++block)
        peak = max_magnitude(peak, abs(load(&scales[block][key])));
      store(&peaks[key], peak);
    }
  }

  KVATTN_INLINE void gather(const CacheRows& rows, int blocks, int offset, KeyFloats* out) const {
    std::array<std::array<uint16_t, kStreamKeys>, kMaxBlocks> halves;
    for (int first = 0; first < keys; first += 4) {
      const std::byte* const* tokens = rows.tokens + first;
      const std::array four{tokens[0], tokens[1], tokens[2], tokens[3]};
      for (int block = 0; block < blocks; ++block) {
        const int64_t at = rows.head_offset + offset + block * Blocks<F>::kBytes;
        uint64_t packed = 0;
        KVATTN_UNROLL
        for (int key = 0; key < 4; ++key)
          packed |= uint64_t{read<uint16_t>(four[key] + at)} << 16 * key;
        write(&halves[block][first], packed);
      }
    }
    for (int block = 0; block < blocks; ++block) {
      for (int key = 0; key < keys; key += kLanes)
        store(&out[block][key], load_f16(&halves[block][key]));
    }
  }
};

// Sums weights times levels for one group of V, over pairs of keys.
template <const Format& F, int Rows>
class GroupProduct {
 public:
  static constexpr int kVectors = kGroup / kLanes;

  // Calls finish(row, vector, sum) for each sum.
  template <class Finish>
  KVATTN_INLINE static void run(const CacheRows& rows, int64_t block_offset, int group,
                                const std::array<KeyWords, Rows>& weights, Prefetcher& prefetcher,
                                Finish finish) {
    const ptrdiff_t pairs = (rows.count + 1) / 2;
    std::array<std::array<I16, kVectors - kAtOnce>, kStreamKeys / 2> deferred;
    pass(pairs, weights, 0, finish, [&](ptrdiff_t pair) {
      prefetcher.advance<2 * Blocks<F>::kBytes / Blocks<F>::kGroups>();
      const Shorts even = levels(rows.tokens[2 * pair] + block_offset, group);
      const Shorts odd = levels(rows.tokens[2 * pair + 1] + block_offset, group);
      if constexpr (kShortVectors == 1) {
        return interleave(even[0], odd[0]);
      } else if constexpr (kAtOnce < kVectors) {
        deferred[pair] = interleave(even[1], odd[1]);
        return interleave(even[0], odd[0]);
      } else {
        const auto low = interleave(even[0], odd[0]);
        const auto high = interleave(even[1], odd[1]);
        return std::array{low[0], low[1], high[0], high[1]};
      }
    });
    if constexpr (kAtOnce < kVectors) {
      pass(pairs, weights, kAtOnce, finish, [&](ptrdiff_t pair) { return deferred[pair]; });
    }
  }

 private:
  // If the sums would not fit in registers, half of the group waits for a second pass.
  static constexpr int kAtOnce = Rows * kVectors <= 8 ? kVectors : 2;

  KVATTN_INLINE static Shorts levels(const std::byte* block, int group) {
    return Blocks<F>::template shorts<kValueLevelLimit>(block, group);
  }

  template <class Finish, class Source>
  KVATTN_INLINE static void pass(ptrdiff_t pairs, const std::array<KeyWords, Rows>& weights,
                                 int first_vector, Finish finish, Source source) {
    std::array<std::array<I32, kAtOnce>, Rows> sums{};
    ptrdiff_t pair = 0;
    do {
      const std::array<I16, kAtOnce> values = source(pair);
      KVATTN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const I16 weight = as<I16>(splat(read<int32_t>(&weights[row][pair])));
        KVATTN_UNROLL
        for (int i = 0; i < kAtOnce; ++i) sums[row][i] = dot_add(values[i], weight, sums[row][i]);
      }
    } while (++pair < pairs);
    KVATTN_UNROLL
    for (int n = 0; n < Rows * kAtOnce; ++n) {
      finish(n / kAtOnce, first_vector + n % kAtOnce, sums[n / kAtOnce][n % kAtOnce]);
    }
  }
};

// A block's scale goes into its key's weight, and the greatest such product becomes 32767.
template <const Format& F, int Rows>
[[gnu::flatten]] void accumulate_block_rows(const StreamValues& job, const TileScales<F>& tile,
                                            int first_row) {
  const CacheRows values = job.values;
  const float* weights = job.weights + first_row * kStreamKeys;
  std::array<KeyFloats, Rows> stretched;
  std::array<float, Rows> units;
  for (int row = 0; row < Rows; ++row) {
    const float* from = weights + row * kStreamKeys;
    F32 loudest{};
    for (int key = 0; key < tile.keys; key += kLanes) {
      loudest = max_magnitude(loudest, abs(load(from + key) * load(&tile.peaks[key])));
    }
    const float full = across<max_magnitude>(loudest)[0] + kTiny;
    const float scale = kWeightLimit / full;
    for (int key = 0; key < tile.keys; key += kLanes)
      store(&stretched[row][key], load(from + key) * scale);
    units[row] = full * (Blocks<F>::short_step(kValueLevelLimit) / kWeightLimit);
  }

  Prefetcher prefetcher(values, first_row);
  for (int block = 0; block < values.size / F.block_values; ++block) {
    std::array<KeyWords, Rows> words;
    std::array<F32, Rows> minima{};
    for (int key = 0; key < tile.keys; key += 2 * kLanes) {
      const PanelVectors scales = load_panel(&tile.scales[block][key]);
      KVATTN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const PanelVectors own = load_panel(&stretched[row][key]);
        store(&words[row][key / 2],
              as<F32>(round_to_shorts(own[0] * scales[0], own[1] * scales[1])));
        if constexpr (F.has_minimum()) {
          const PanelVectors plain = load_panel(weights + row * kStreamKeys + key);
          const PanelVectors least = load_panel(&tile.minima[block][key]);
          minima[row] = mul_add(plain[0], least[0], mul_add(plain[1], least[1], minima[row]));
        }
      }
    }
    if constexpr (F.has_minimum()) {
      for (F32& minimum : minima) minimum = across<add>(minimum);
    }
    for (int group = 0; group < Blocks<F>::kGroups; ++group) {
      float* sums = job.sums + first_row * values.size + block * F.block_values + group * kGroup;
      GroupProduct<F, Rows>::run(values, values.head_offset + block * Blocks<F>::kBytes, group,
                                 words, prefetcher, [&](int row, int vector, I32 sum) {
                                   float* to = sums + row * values.size + vector * kLanes;
                                   const F32 earlier = mul_add(
                                       load(to), splat(job.keep[first_row + row]), minima[row]);
                                   store(to, mul_add(to_float(sum), splat(units[row]), earlier));
                                 });
    }
  }
}

template <const Format& F>
void accumulate_blocks(const StreamValues& job) {
  const TileScales<F> tile(job.values);
  for_row_chunks(job.rows,
                 [&](auto rows, int first) { accumulate_block_rows<F, rows>(job, tile, first); });
}

// Where accumulate_blocks leaves each element, after unpacking and interleaving.
template <const Format& F>
inline constexpr Order kAccumulateOrder = make_order([](int p) {
  const int vector = p / (2 * kLanes);
  const int half = p / kLanes % 2;
  const int lane = p % kLanes;
  return Blocks<F>::kShortOrder[vector * 2 * kLanes + lane / 4 * 8 + half * 4 + lane % 4];
});

}  // namespace
}  // namespace kvattn::cpu
