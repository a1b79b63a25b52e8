// The two products in f32 over rows of floats, with no Tile. Widening a load costs less than
// storing it would, so decode reads the cache this way. A lane is a dimension.
#pragma once

#include "backends/cpu/kernels/floats.h"

namespace kvattn::cpu {
namespace {

// Stores the products of Keys keys with each row, still spread over the lanes.
template <const Format& F, int Rows, int Keys>
KVATTN_INLINE void multiply_keys(const std::byte* const* tokens, const CacheRows& keys,
                                 const float* queries, ptrdiff_t stride, F32* out) {
  std::array<const std::byte*, Keys> places;
  unroll<Keys>([&](int key)
                   KVATTN_LAMBDA { places[key] = opaque(tokens[key] + keys.head_offset); });
  std::array<const float*, Rows> rows;
  unroll<Rows>([&](int row) KVATTN_LAMBDA { rows[row] = opaque(queries + row * stride); });
  std::array<std::array<F32, Keys>, Rows> sums{};
  ptrdiff_t i = 0;
  do {
    std::array<F32, Keys> values;
    unroll<Keys>([&](int key) KVATTN_LAMBDA { values[key] = load_floats<F>(places[key], i); });
    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      F32 own = load(rows[row] + i);
      KVATTN_PIN(own);
      unroll<Keys>([&](int key) KVATTN_LAMBDA {
        sums[row][key] = mul_add(own, values[key], sums[row][key]);
      });
    });
    i += kLanes;
  } while (i < keys.size);
  unroll<Rows>([&](int row) KVATTN_LAMBDA {
    if constexpr (Keys == 4) {
      out[row * kLanes] = across_each<add, 4>(sums[row].data());
    } else {
      unroll<Keys>([&](int key) KVATTN_LAMBDA { out[row * kLanes + key] = sums[row][key]; });
    }
  });
}

// Takes `count` rows, which is a multiple of Rows.
template <const Format& F, int Rows>
[[gnu::noinline]] void score_rows(const ScoreJob& job, int first_row, int count) {
  constexpr int kKeys = Rows >= 3 && kRegisters == 16 && kLanes == 8 ? 3
                        : Rows >= 3 && kRegisters == 16              ? 2
                                                                     : 4;  // as registers allow
  constexpr int kJoined = kKeys == 4 ? 4 : 1;
  const CacheRows keys = job.keys.cache;
  const ptrdiff_t stride = job.layout.row_stride();
  const float scale = read<QueryTerms>(job.queries + job.layout.words).step;
  for (ptrdiff_t first = job.range.begin; first < job.range.end; first += kLanes) {
    for (ptrdiff_t row = first_row; row < first_row + count; row += Rows) {
      std::array<F32, Rows * kLanes> products;
      const auto multiply = [&](auto some, int key) KVATTN_LAMBDA {
        job.prefetcher.advance(2 * Rows * some * keys.size / kLanes);
        multiply_keys<F, Rows, some>(keys.tokens + first + key, keys, job.queries + row * stride,
                                     stride, &products[key / kJoined]);
      };
#pragma GCC unroll 1
      for (int key = 0; key + kKeys <= kLanes; key += kKeys) multiply(Count<kKeys>{}, key);
      if constexpr (kLanes % kKeys != 0) multiply(Count<kLanes % kKeys>{}, kLanes / kKeys * kKeys);
      for (int i = 0; i < Rows; ++i) {
        store(job.scores + (row + i) * kTileKeys + first,
              across_each<add, kLanes, kJoined>(&products[i * kLanes]) * kLoadFactor<F> * scale);
      }
    }
  }
}

template <const Format& F>
void score_in_place(const ScoreJob& job) {
  for_row_shares<4>(job.rows, [&](auto rows, int first, int count)
                                  KVATTN_LAMBDA { score_rows<F, rows>(job, first, count); });
}

// Adds Keys keys to the sums of Rows rows. The weights stay in registers and the sums do not, so
// each row of V is read once, in address order.
template <const Format& F, int Rows, int Keys>
KVATTN_INLINE void add_keys(const std::byte* const* tokens, const CacheRows& values,
                            const float* weights, float* sums) {
  std::array<const std::byte*, Keys> places;
  unroll<Keys>([&](int key)
                   KVATTN_LAMBDA { places[key] = opaque(tokens[key] + values.head_offset); });
  std::array<float*, Rows> rows;
  std::array<std::array<F32, Keys>, Rows> factors;
  unroll<Rows>([&](int row) KVATTN_LAMBDA {
    rows[row] = opaque(sums + row * padded_size(values.size));
    unroll<Keys>([&](int key) KVATTN_LAMBDA {
      factors[row][key] = splat(weights[row * kTileKeys + key]) * kLoadFactor<F>;
    });
  });
  ptrdiff_t i = 0;
  do {
    std::array<F32, Keys> own;
    unroll<Keys>([&](int key) KVATTN_LAMBDA { own[key] = load_floats<F>(places[key], i); });
    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      F32 sum = load(rows[row] + i);
      unroll<Keys>([&](int key) KVATTN_LAMBDA { sum = mul_add(factors[row][key], own[key], sum); });
      store(rows[row] + i, sum);
    });
    i += kLanes;
  } while (i < values.size);
}

template <const Format& F, int Rows>
[[gnu::noinline]] void accumulate_rows(const ValueJob& job, int first_row, int count) {
  constexpr int kKeys = Rows >= 3 && kRegisters == 16 ? 3 : 4;
  const CacheRows values = job.values.cache;
  const ptrdiff_t padded = padded_size(values.size);
  for (ptrdiff_t row = first_row; row < first_row + count; ++row) {
    const float rescale = job.rescales[row];
    float* sums = job.sums + row * padded;
    for (ptrdiff_t i = 0; rescale != 1 && i < padded; i += kLanes)
      store(sums + i, load(sums + i) * rescale);
  }
  ptrdiff_t key = job.range.begin;
  const auto add = [&](auto some) KVATTN_LAMBDA {
    for (ptrdiff_t row = first_row; row < first_row + count; row += Rows) {
      job.prefetcher.advance(2 * Rows * some * values.size / kLanes);
      add_keys<F, Rows, some>(values.tokens + key, values, job.weights + row * kTileKeys + key,
                              job.sums + row * padded);
    }
    key += some;
  };
  // What threes leave over goes in twos.
  while (key < job.range.end && (kKeys == 4 || job.range.end - key > 4 || job.range.end - key == 3))
    add(Count<kKeys>{});
  while (kKeys == 3 && key < job.range.end) add(Count<2>{});
}

template <const Format& F>
void accumulate_in_place(const ValueJob& job) {
  for_row_shares<4>(job.rows, [&](auto rows, int first, int count)
                                  KVATTN_LAMBDA { accumulate_rows<F, rows>(job, first, count); });
}

}  // namespace
}  // namespace kvattn::cpu
