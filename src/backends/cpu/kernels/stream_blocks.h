// Decode kernels for block formats. Levels go from the cache into integer multiplies as they are;
// scales and minima are applied outside the sums.
#pragma once

#include "backends/cpu/kernels/stream.h"
#include "backends/cpu/kernels/transposed_rows.h"

namespace kvattn::cpu {
namespace {

// The greatest int16 that splits in two signed bytes.
inline constexpr float kMultiplierLimit = 0x7F7F;

// How large levels may be for a sum of so many products to fit int32, with room for a split.
constexpr int level_limit(int products) { return 0x10000 / products - 1; }

// The levels that a lane sums in one step. Their multipliers take half as many words.
template <class Dots>
inline constexpr int kDepth = Dots::kVectors* kUnits<typename Dots::Levels>;

template <const Format& F>
KVATTN_INLINE void store_multipliers(float* words, F32 a, F32 b) {
  store(words, as<F32>(Blocks<F>::Dots::arrange(round_to_shorts(a, b))));
}

// ---- Scores: a lane is a key, so no sum crosses lanes ----

// out: [size] multipliers, then the sum of each block of Q, which meets that block's minimum. A
// minimum may be far larger than its scale, so these sums are of unrounded values.
template <const Format& F>
float quantize_query(const float* row, int size, float* out) {
  const float peak = greatest_magnitude(row, size) + kTiny;
  const float scale = kMultiplierLimit / peak;
  for (int block = 0; block < size / F.block_values; ++block) {
    F32 sum{};
    for (int i = block * F.block_values; i < (block + 1) * F.block_values; i += 2 * kLanes) {
      const VectorPair steps{load(row + i) * scale, load(row + i + kLanes) * scale};
      store_multipliers<F>(out + i / 2, steps[0], steps[1]);
      sum += steps[0] + steps[1];
    }
    if constexpr (F.has_minimum()) out[size / 2 + block] = across<add>(sum)[0];
  }
  return peak / kMultiplierLimit;
}

// Scores Vectors * kLanes keys for Rows rows, a block at a time.
template <const Format& F, int Rows, int Vectors>
class KeyScorer {
 public:
  // Prefetches per chunk.
  static constexpr int kLines =
      ceil_div(Vectors * kLanes * Blocks<F>::kBytes, kCacheLine* Blocks<F>::kChunks);

  // `words` holds the TransposedRows of each vector of keys, `stride` apart.
  KVATTN_INLINE KeyScorer(float* words, int stride, const float* queries, ptrdiff_t size)
      : words_(words), stride_(stride), queries_(queries), size_(size) {}

  KVATTN_INLINE void add_block(int block, Trickle& lines) {
    const int offset = block * B::kBytes;
    std::array<F32, Vectors> scales;
    unroll<Vectors>([&](auto i) KVATTN_LAMBDA {
      scales[i] = keys(i).f16_at(offset);
      squares_[i] = mul_add(scales[i], scales[i], squares_[i]);
      if constexpr (F.has_minimum()) {
        static_assert(!B::kFine);
        const F32 minima = keys(i).f16_at(offset + F.minimum_offset);
        unroll<Rows>([&](auto row) KVATTN_LAMBDA {
          const float sum = queries_[row * size_ + size_ / 2 + block];
          totals_[row][i] = mul_add(minima, splat(sum), totals_[row][i]);
        });
      }
    });
#pragma GCC unroll 1
    for (int chunk = 0; chunk < B::kChunks; ++chunk) {
      const Sums sums =
          multiply(B::chunk_at(offset, chunk),
                   queries_ + (block * F.block_values + chunk * B::kChunk) / 2, lines);
      unroll<Rows * Vectors>([&](auto n) KVATTN_LAMBDA {
        F32& total = totals_[n / Vectors][n % Vectors];
        total = mul_add(to_float(Dots::total(sums[n / Vectors][n % Vectors])), scales[n % Vectors],
                        total);
      });
    }
  }

  // Returns each key's sum of squared scales, or the greater where keys share a lane.
  KVATTN_INLINE F32 finish(float* scores) const {
    unroll<Rows * Vectors>([&](auto n) KVATTN_LAMBDA {
      store(scores + n / Vectors * kStreamKeys + n % Vectors * kLanes,
            totals_[n / Vectors][n % Vectors] * B::template kStep<kLimit>);
    });
    return max_magnitude(squares_.front(), squares_.back());
  }

 private:
  using B = Blocks<F>;
  using Dots = typename B::Dots;
  using Sums = std::array<std::array<typename Dots::Sum, Vectors>, Rows>;
  static constexpr int kLimit = level_limit(B::kChunk);
  static constexpr int kQuadSteps = 16 * B::kFields / kDepth<Dots>;
  static_assert(Vectors <= 2);

  [[nodiscard]] KVATTN_INLINE TransposedRows keys(int vector) const {
    return TransposedRows(words_ + vector * stride_);
  }

  KVATTN_INLINE Sums multiply(typename B::Chunk chunk, const float* queries, Trickle& lines) const {
    Sums sums{};
    std::array<std::array<F32, B::kHighBytes / 4>, Vectors> high;
    unroll<Vectors>([&](int i) KVATTN_LAMBDA {
      high[i] = keys(i).template words_at<B::kHighBytes / 4>(chunk.high);
    });
    std::array<Quad, Vectors> low;
    std::array<const float*, Rows> rows;
    KVATTN_UNROLL
    for (int row = 0; row < Rows; ++row) rows[row] = opaque(queries + row * size_);
    constexpr int kSteps = B::kChunk / kDepth<Dots>;
    unroll<kSteps>([&](auto step) KVATTN_LAMBDA {
      for (int line = step * kLines / kSteps; line < (step + 1) * kLines / kSteps; ++line)
        lines.next();
      unroll<Vectors>([&](auto i) KVATTN_LAMBDA {
        if (step % kQuadSteps == 0)
          low[i] = keys(i).template words_at<4>(chunk.low + step / kQuadSteps * 16);
        std::array<typename Dots::Levels, Dots::kVectors> levels;
        unroll<Dots::kVectors>([&](auto n) KVATTN_LAMBDA {
          constexpr int kVector = decltype(step)::value * Dots::kVectors + decltype(n)::value;
          levels[n] = B::template across<kVector, kLimit>(low[i], high[i].data());
        });
        KVATTN_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row][i] = Dots::step(levels, rows[row] + step * kDepth<Dots> / 2, sums[row][i]);
      });
    });
    return sums;
  }

  float* words_;
  int stride_;
  const float* queries_;
  ptrdiff_t size_;
  std::array<std::array<F32, Vectors>, Rows> totals_{};
  std::array<F32, Vectors> squares_{};
};

// Returns a generous estimate of the greatest Euclidean length of a key.
template <const Format& F, int Rows>
float score_block_rows(const StreamScores& job, int first_row) {
  constexpr int kVectors = kLanes == 16 || Rows <= 2 ? 2 : 1;  // as registers allow
  const CacheRows keys = job.keys;
  const int stride = TransposedRows::size_for(F.row_bytes(keys.size));
  const Prefetcher prefetcher(keys.ahead, job.rows);
  F32 squares{};
  for (int first = 0; first < keys.count; first += kVectors * kLanes) {
    float* words = job.scratch + first / kLanes * stride;
    for (int i = 0; first_row == 0 && i < kVectors; ++i) {
      TransposedRows(words + i * stride)
          .fill(keys.tokens + first + i * kLanes, keys.head_offset, F.row_bytes(keys.size));
    }
    KeyScorer<F, Rows, kVectors> scorer(words, stride, job.queries + first_row * keys.size,
                                        keys.size);
    constexpr int kLines = KeyScorer<F, Rows, kVectors>::kLines * Blocks<F>::kChunks;
    Trickle lines = prefetcher.trickle(ceil_div(kVectors * kLanes * Blocks<F>::kBytes, kLines),
                                       keys.size / F.block_values * kLines);
    for (int block = 0; block < keys.size / F.block_values; ++block) {
      scorer.add_block(block, lines);
    }
    squares = max_magnitude(squares, scorer.finish(job.scores + first_row * kStreamKeys + first));
  }
  return __builtin_sqrtf(across<max_magnitude>(squares)[0] * F.block_values) *
         Blocks<F>::greatest_level() / 2;
}

template <const Format& F>
float score_blocks(const StreamScores& job) {
  float length = 0;
  for_row_chunks(job.rows, [&](auto rows, int first) {
    // A later chunk may take keys in wider steps, and so go past those that the first transposed.
    // The softmax hides those scores, but nothing would hide their lengths.
    const float own = score_block_rows<F, rows>(job, first);
    if (first == 0) length = own;
  });
  return length;
}

// ---- Values: a lane is a dimension ----

using KeyFloats = std::array<float, kStreamKeys>;

// The scales and minima of a tile's V rows, with a lane for each key. A scale is the product of
// its key's peak, its block's gain and a share of at most 1, so that neither a loud key nor a loud
// block leaves the others with coarse multipliers.
template <const Format& F>
struct TileScales {
  static constexpr int kMaxBlocks = kMaxHeadSize / F.block_values;

  alignas(kCacheLine) std::array<KeyFloats, kMaxBlocks> shares;
  std::array<KeyFloats, F.has_minimum() ? kMaxBlocks : 1> minima;
  KeyFloats peaks;
  std::array<float, kMaxBlocks> gains;
  int keys;  // padded to whole vectors of int16

  explicit TileScales(const CacheRows& rows)
      : keys(static_cast<int>(round_up(rows.count, 2 * kLanes))) {
    const int blocks = rows.size / F.block_values;
    gather(rows, blocks, 0, shares.data());
    if constexpr (F.has_minimum()) gather(rows, blocks, F.minimum_offset, minima.data());
    if (blocks == 1) {
      for (int key = 0; key < keys; key += kLanes) {
        store(&peaks[key], load(&shares[0][key]));
        store(&shares[0][key], splat(1.0F));
      }
      gains[0] = 1;
      return;
    }
    KeyFloats inverses;
    for (int key = 0; key < keys; key += kLanes) {
      F32 peak = splat(kTiny);
      for (int block = 0; block < blocks; ++block)
        peak = max_magnitude(peak, abs(load(&shares[block][key])));
      store(&peaks[key], peak);
      store(&inverses[key], 1 / peak);
    }
    for (int block = 0; block < blocks; ++block) {
      F32 gain = splat(kTiny);
      for (int key = 0; key < keys; key += kLanes) {
        const F32 share = load(&shares[block][key]) * load(&inverses[key]);
        store(&shares[block][key], share);
        gain = max_magnitude(gain, abs(share));
      }
      gains[block] = across<max_magnitude>(gain)[0];
    }
    for (int block = 0; block < blocks; ++block) {
      const float inverse = 1 / gains[block];
      for (int key = 0; key < keys; key += kLanes)
        store(&shares[block][key], load(&shares[block][key]) * inverse);
    }
  }

  // The f16 at `offset` in each block.
  KVATTN_INLINE void gather(const CacheRows& rows, int blocks, int offset, KeyFloats* out) const {
    constexpr int kBytes = Blocks<F>::kBytes;
    constexpr int kAtOnce = kHasPartialLoads ? std::min<int>((sizeof(F32) - 2) / kBytes + 1, 4) : 1;
    for (int key = 0; key < keys; key += kLanes) {
      for (int block = 0; block < blocks; block += kAtOnce) {
        const std::byte* const* tokens = opaque(rows.tokens + key);
        const int64_t at = rows.head_offset + block * kBytes;
        if constexpr (kAtOnce == 1) {
          store(&out[block][key], low_f16(as<U32>(gather_quad(tokens, at)[0]) >> 8 * offset));
        } else {
          const int count = std::min(kAtOnce, blocks - block);
          const Quad values = gather_f16(Count<kBytes>{}, tokens, at + offset, count);
          unroll<kAtOnce>([&](int i) KVATTN_LAMBDA {
            if (i < count) store(&out[block + i][key], values[i]);
          });
        }
      }
    }
  }
};

// Adds weights times V to the sums of Rows rows, a block at a time.
template <const Format& F, int Rows>
class ValueAdder {
 public:
  KVATTN_INLINE ValueAdder(const StreamValues& job, const TileScales<F>& tile, int first_row)
      : values_(job.values),
        tile_(tile),
        weights_(job.weights + first_row * kStreamKeys),
        keep_(job.keep + first_row),
        sums_(job.sums + first_row * values_.size),
        prefetcher_(values_.ahead, job.rows) {
    const auto loudness = [&](int row, int key) KVATTN_LAMBDA {
      return load(weights_ + row * kStreamKeys + key) * load(&tile.peaks[key]);
    };
    Quad peaks{};
    for (int key = 0; key < tile.keys; key += kLanes) {
      unroll<Rows>([&](int row) KVATTN_LAMBDA {
        peaks[row] = max_magnitude(peaks[row], abs(loudness(row, key)));
      });
    }
    const F32 loudest = across_four<max_magnitude>(peaks) + kTiny;
    const F32 stretches = kMultiplierLimit / loudest;
    row_units_ = loudest * (B::template kStep<kLimit> / kMultiplierLimit);
    for (int key = 0; key < tile.keys; key += kLanes) {
      unroll<Rows>([&](int row) KVATTN_LAMBDA {
        store(&loudness_[row][key], loudness(row, key) * stretches[row]);
      });
    }
  }

  KVATTN_INLINE void add_block(int block) {
    weigh(block);
#pragma GCC unroll 1
    for (int chunk = 0; chunk < B::kChunks; ++chunk) {
      unroll<B::kVectors / kAtOnce>([&](auto pass) KVATTN_LAMBDA {
        add_vectors<pass * kAtOnce>(B::chunk_at(values_.head_offset + block * B::kBytes, chunk),
                                    sums_ + block * F.block_values + chunk * B::kChunk);
      });
    }
  }

 private:
  using B = Blocks<F>;
  using Dots = typename B::Dots;
  using Levels = typename Dots::Levels;
  static constexpr int kLimit = level_limit(kStreamKeys);
  // As many vectors as leave half the registers free.
  static constexpr int kAtOnce = std::min<int>(
      B::kVectors, Rows * 4 * sizeof(typename Dots::Sum) <= kRegisters / 2 * sizeof(I32) ? 4 : 2);

  // Folds the block's scales into the weights.
  KVATTN_INLINE void weigh(int block) {
    store(units_.data(), row_units_ * tile_.gains[block]);
    minima_ = {};
    for (int key = 0; key < tile_.keys; key += 2 * kLanes) {
      const VectorPair shares = load_pair(&tile_.shares[block][key]);
      KVATTN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const VectorPair own = load_pair(&loudness_[row][key]);
        store_multipliers<F>(&multipliers_[(row * kStreamKeys + key) / 2], own[0] * shares[0],
                             own[1] * shares[1]);
        if constexpr (F.has_minimum()) {
          const VectorPair plain = load_pair(weights_ + row * kStreamKeys + key);
          const VectorPair least = load_pair(&tile_.minima[block][key]);
          minima_[row] = mul_add(plain[0], least[0], mul_add(plain[1], least[1], minima_[row]));
        }
      }
    }
    if constexpr (F.has_minimum()) {
      for (F32& minimum : minima_) minimum = across<add>(minimum);
    }
  }

  template <int First>
  KVATTN_INLINE void add_vectors(typename B::Chunk chunk, float* chunk_sums) {
    constexpr int kKeys = 8;  // a round; those beyond the count have multipliers of 0
    constexpr int kRoundBytes = ceil_div(kKeys * B::kBytes * kAtOnce, B::kVectors * B::kChunks);
    constexpr int kLines = ceil_div(kRoundBytes, kCacheLine);
    Trickle lines =
        prefetcher_.trickle(ceil_div(kRoundBytes, kLines), ceil_div(values_.count, kKeys) * kLines);
    std::array<std::array<typename Dots::Sum, kAtOnce>, Rows> sums{};
    const float* words = multipliers_.data();
    const std::byte* const* rows = values_.tokens;
    const std::byte* const* end = rows + values_.count;
    do {
      unroll<kLines>([&](int /*line*/) KVATTN_LAMBDA { lines.next(); });
      KVATTN_UNROLL
      for (int key = 0; key < kKeys; key += kDepth<Dots>) {
        unroll<kAtOnce>([&](auto i) KVATTN_LAMBDA {
          std::array<Levels, Dots::kVectors> levels;
          KVATTN_UNROLL
          for (int n = 0; n < Dots::kVectors; ++n)
            levels[n] = B::template along<First + i, Levels, kLimit>(
                rows + key + n * kUnits<Levels>, chunk);
          KVATTN_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row][i] = Dots::step(levels, words + (row * kStreamKeys + key) / 2, sums[row][i]);
        });
      }
      words = opaque(words + kKeys / 2);
      rows = opaque(rows + kKeys);
    } while (rows < end);
    unroll<Rows * kAtOnce>([&](auto n) KVATTN_LAMBDA {
      constexpr int kRow = n / kAtOnce;
      float* to = chunk_sums + kRow * values_.size + B::position_along(First + n % kAtOnce);
      const F32 earlier = F.has_minimum() ? mul_add(load(to), splat(keep_[kRow]), minima_[kRow])
                                          : load(to) * keep_[kRow];
      store(to,
            mul_add(to_float(Dots::total(sums[kRow][n % kAtOnce])), splat(units_[kRow]), earlier));
    });
  }

  CacheRows values_;
  const TileScales<F>& tile_;
  const float* weights_;
  const float* keep_;
  float* sums_;
  Prefetcher prefetcher_;
  F32 row_units_;                    // the worth of a step, in the row's lane
  std::array<float, kLanes> units_;  // the same within a block
  std::array<F32, Rows> minima_;
  alignas(
      kCacheLine) std::array<KeyFloats, Rows> loudness_;   // weight times the key's peak, in steps
  std::array<float, Rows * kStreamKeys / 2> multipliers_;  // [row][key], two to a word
};

template <const Format& F, int Rows>
void accumulate_block_rows(const StreamValues& job, const TileScales<F>& tile, int first_row) {
  ValueAdder<F, Rows> adder(job, tile, first_row);
  for (int block = 0; block < job.values.size / F.block_values; ++block) adder.add_block(block);
}

template <const Format& F>
void accumulate_blocks(const StreamValues& job) {
  const TileScales<F> tile(job.values);
  for_row_chunks(job.rows,
                 [&](auto rows, int first) { accumulate_block_rows<F, rows>(job, tile, first); });
}

}  // namespace
}  // namespace kvattn::cpu
