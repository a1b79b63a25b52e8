// Softmax weights times a Tile of V, in integers.
//
// A key's weight takes on the scale of its block, so a loud row of V cannot wipe out the quiet
// ones. For each row and block, the greatest such product then becomes the greatest integer.
#pragma once

#include "backends/cpu/kernels/multiply.h"

namespace kvattn::cpu {
namespace {

// For one block, with an entry for each row: sums += integer sum * step + offset.
struct WeightTerms {
  using RowFloats = std::array<float, kMaxPanelRows + kLanes>;  // with room to store whole vectors
  RowFloats steps, inverse_steps, offsets;
  F32 greatest_shifted;  // of any row: a lane's rounded weights times the shift
};

// Where an Accumulator finds its strips, and what their words lack of the levels.
struct TileStrips {
  static constexpr int kNarrowLimit = 0;  // the greatest level, where Dots::Narrow is worth a try
  template <class Dots>
  static constexpr bool kIsShifted = Dots::kBiasesLevels;
  static float shift(const BlockLevels& levels) { return static_cast<float>(-levels.limit); }

  KVATTN_INLINE static const float* strip(const Tile& tile, const CacheRows& /*rows*/,
                                          ptrdiff_t dimension, size_t first_word) {
    return tile.words + dimension * tile.strip_words + first_word * kStrip;
  }
};

// Takes `count` rows, which is a multiple of Rows.
template <class Dots, class Strips, int Rows>
class Accumulator {
 public:
  KVATTN_INLINE Accumulator(const ValueJob& job, int first_row, int count)
      : tile_(*job.values.tile),
        cache_(job.values.cache),
        prefetcher_(job.prefetcher),
        weights_(job.weights + first_row * kTileKeys),
        rescales_(job.rescales + first_row),
        size_(padded_size(job.values.cache.size)),
        sums_(job.sums + first_row * size_),
        begin_(job.range.begin),
        end_(job.range.end),
        count_(count),
        level_limit_(job.levels.limit),
        shift_(Strips::shift(job.levels)) {}

  KVATTN_INLINE void run() {
    std::array<WeightTerms, kMaxHeadSize / 32> terms;
    alignas(kCacheLine) std::array<float, kMaxPanelRows * kStride> words;
    // All blocks first, since each alone is a long chain of dependent steps.
    for (int block = 0; block < tile_.blocks; ++block) {
      if (kTriesNarrow) terms[block].greatest_shifted = F32{};
      for (int row = 0; row < count_; row += kFew) measure(block, row, terms[block]);
    }
    const ptrdiff_t block_size = size_ / tile_.blocks;
    for (int block = 0; block < tile_.blocks; ++block) {
      unroll<kPlanes>([&](auto plane) KVATTN_LAMBDA {
        for (int row = 0; row < count_; row += kFew)
          quantize<plane>(block, row, terms[block], &words[row * kStride]);
        const auto add_strips = [&](auto dots) KVATTN_LAMBDA {
          for (ptrdiff_t i = block * block_size; i < (block + 1) * block_size; i += kStrip) {
            for (int row = 0; row < count_; row += Rows)
              add_strip<decltype(plane)::value, decltype(dots)>(i, row, terms[block],
                                                                &words[row * kStride]);
          }
        };
        if constexpr (kTriesNarrow) {
          choose_width<Dots>(is_narrow(terms[block]), add_strips);
        } else {
          add_strips(Dots{});
        }
      });
    }
  }

 private:
  static constexpr int kFew = std::min(Rows, 4);
  static constexpr int kStride = kTileKeys / Dots::kValues;
  // Signed bytes have too few bits alone, so a second plane has what the first lost.
  static constexpr int kPlanes = Dots::kValues == 4 && !Dots::kUnsignedRows ? 2 : 1;
  static constexpr bool kIsShifted = Strips::template kIsShifted<Dots>;
  static constexpr bool kTriesNarrow =
      Strips::kNarrowLimit != 0 && !std::is_void_v<typename Dots::Narrow>;
  static_assert(kPlanes == 1 || !kIsShifted, "a second plane takes no offset");

  // In int16, as large as a tile's sum allows, with room for dither.
  [[nodiscard]] KVATTN_INLINE float weight_limit() const {
    if (Dots::kValues == 4) return Dots::kUnsignedRows ? 255 : 127;
    return std::min(0x1p31F / kTileKeys / static_cast<float>(level_limit_ + 1), 32767.0F) - 1;
  }

  // An int16 takes the weights of half the lanes.
  [[nodiscard]] KVATTN_INLINE bool is_narrow(const WeightTerms& terms) const {
    const float most = across<max_magnitude>(terms.greatest_shifted)[0];
    return most * (kLanes / 2.0F * Strips::kNarrowLimit) <= INT16_MAX * __builtin_fabsf(shift_);
  }

  template <class Combine>
  KVATTN_INLINE Quad over_keys(int row, const float* factors, Combine combine) const {
    const float* weights = opaque(weights_ + row * kTileKeys);
    Quad results{};
    ptrdiff_t key = begin_;
    do {
      unroll<4 * kFew>([&](int n) KVATTN_LAMBDA {
        const ptrdiff_t at = key + n / kFew * kLanes;
        F32& result = results[n % kFew];
        result = combine(load(weights + n % kFew * kTileKeys + at), load(factors + at), result);
      });
      key = opaque(key + 4 * kLanes);
    } while (key < end_);
    return results;
  }

  KVATTN_INLINE void measure(int block, int row, WeightTerms& terms) const {
    const auto greater = [](F32 weight, F32 scale, F32 most)
                             KVATTN_LAMBDA { return max_magnitude(most, weight * scale); };
    const F32 greatest =
        across_four<max_magnitude>(over_keys(row, tile_.magnitudes + block * kTileKeys, greater)) +
        kTiny;
    store(&terms.steps[row], greatest * (1 / weight_limit()));
    store(&terms.inverse_steps[row], weight_limit() / greatest);
    store(&terms.offsets[row],
          tile_.minima == nullptr
              ? F32{}
              : across_four<add>(over_keys(row, tile_.minima + block * kTileKeys, mul_add)));
  }

  // Weights are dithered, so that many tiny ones are not all lost.
  template <int Plane>
  KVATTN_INLINE void quantize(int block, int first_row, WeightTerms& terms, float* out) const {
    prefetcher_.advance(7 * kFew * (end_ - begin_) / kLanes);
    const float* scales =
        (Dots::kUnsignedRows ? tile_.magnitudes : tile_.scales) + block * kTileKeys;
    const float* weights = opaque(weights_ + first_row * kTileKeys);
    const bool has_shifts = Dots::kUnsignedRows && tile_.shifts != nullptr;
    Quad shifted{};  // what the rounded weights make of all that is added to the levels
    ptrdiff_t key = begin_;
    do {
      const Quad own_scales = load_quad(scales + key);
      const Quad dither = load_quad(&kDither<kTileKeys>[key]);
      unroll<kFew>([&](int row) KVATTN_LAMBDA {
        const F32 inverse = splat(terms.inverse_steps[first_row + row]);
        std::array<I32, 4> rounded;
        unroll<4>([&](int i) KVATTN_LAMBDA {
          const F32 weight = load(weights + row * kTileKeys + key + i * kLanes) * own_scales[i];
          rounded[i] =
              round_to_ints(kPlanes == 1 ? mul_add(weight, inverse, dither[i]) : weight * inverse);
          if constexpr (Plane == 1) {
            const F32 lost = weight * inverse - to_float(rounded[i]);
            rounded[i] = round_to_ints(mul_add(lost, splat(kPlaneRatio), dither[i]));
          }
        });
        float* to = out + row * kStride + static_cast<size_t>(key) / Dots::kValues;
        if constexpr (Dots::kValues == 4) {
          store(to, as<F32>(pack_bytes<Dots::kUnsignedRows>(rounded)));
        } else {
          store(to, as<F32>(pack_shorts(rounded[0], rounded[1])));
          store(to + kLanes, as<F32>(pack_shorts(rounded[2], rounded[3])));
        }
        if constexpr (kIsShifted) {
          const I32 sum = wrapping_add(wrapping_add(rounded[0], rounded[1]),
                                       wrapping_add(rounded[2], rounded[3]));
          shifted[row] = mul_add(to_float(sum), splat(shift_), shifted[row]);
        }
        if (!has_shifts) return;
        unroll<4>([&](int i) KVATTN_LAMBDA {
          shifted[row] =
              mul_add(to_float(rounded[i]),
                      load(tile_.shifts + block * kTileKeys + key + i * kLanes), shifted[row]);
        });
      });
      key = opaque(key + 4 * kLanes);
    } while (key < end_);
    if constexpr (kTriesNarrow) {
      unroll<kFew>([&](int row) KVATTN_LAMBDA {
        terms.greatest_shifted = max_magnitude(terms.greatest_shifted, abs(shifted[row]));
      });
    }
    if (!kIsShifted && !has_shifts) return;
    float* offsets = &terms.offsets[first_row];
    store_first<kFew>(
        offsets, mul_add(across_four<add>(shifted), load(&terms.steps[first_row]), load(offsets)));
  }

  template <int Plane, class OwnDots>
  KVATTN_INLINE void add_strip(ptrdiff_t dimension, int first_row, const WeightTerms& terms,
                               const float* words) const {
    const auto first_word = static_cast<size_t>(begin_) / Dots::kValues;
    const auto count = static_cast<size_t>(end_ - begin_) / Dots::kValues;
    prefetcher_.advance(Dots::kCost * 2 * Rows * count);

    const auto products = multiply<OwnDots, Rows>(
        words + first_word, kStride, Strips::strip(tile_, cache_, dimension, first_word), count);
    float* sums = sums_ + first_row * size_ + dimension;
    unroll<Rows>([&](int i) KVATTN_LAMBDA {
      const int row = first_row + i;
      const F32 step = splat(Plane == 0 ? terms.steps[row] : terms.steps[row] * (1 / kPlaneRatio));
      VectorPair earlier = load_pair(sums);
      for (F32& half : earlier)
        half = Plane == 0 ? mul_add(half, splat(rescales_[row]), splat(terms.offsets[row])) : half;
      store(sums, mul_add(to_float(products[i][0]), step, earlier[0]));
      store(sums + kLanes, mul_add(to_float(products[i][1]), step, earlier[1]));
      sums += size_;
    });
  }

  Tile tile_;
  CacheRows cache_;
  Prefetcher& prefetcher_;
  const float* weights_;
  const float* rescales_;
  ptrdiff_t size_;
  float* sums_;
  ptrdiff_t begin_, end_;
  int count_, level_limit_;
  float shift_;
};

template <class Dots, class Strips, int Rows>
[[gnu::noinline]] void accumulate_tile_rows(const ValueJob& job, int first_row, int count) {
  Accumulator<Dots, Strips, Rows>(job, first_row, count).run();
}

template <class Dots, class Strips = TileStrips>
void accumulate_tile(const ValueJob& job) {
  for_row_shares<kMaxRows>(job.rows, [&](auto rows, int first, int count) KVATTN_LAMBDA {
    accumulate_tile_rows<Dots, Strips, rows>(job, first, count);
  });
}

}  // namespace
}  // namespace kvattn::cpu
