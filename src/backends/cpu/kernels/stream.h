// Decode kernels: what all formats share, and the f32 products over rows of floats.
// A lane is a dimension; up to kStreamRows rows share each load from the cache.
#pragma once

#include "backends/cpu/kernels/floats.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kStreamRows = 4;

// Calls run(Count<rows>, first_row) over even shares of the rows.
template <class Run>
KVATTN_INLINE void for_row_chunks(int rows, Run run) {
  for (int first = 0; first < rows;) {
    const int left = rows - first;
    const int share = left <= kStreamRows ? left : left == 5 || left == 6 ? 3 : kStreamRows;
    switch (share) {
      case 1: run(Count<1>{}, first); break;
      case 2: run(Count<2>{}, first); break;
      case 3: run(Count<3>{}, first); break;
      default: run(Count<4>{}, first); break;
    }
    first += share;
  }
}

// Each chunk of rows reads the whole tile, and prefetches its share of the next.
class Prefetcher {
 public:
  KVATTN_INLINE Prefetcher(Lookahead* ahead, int rows)
      : ahead_(ahead), share_(kWhole / static_cast<int>(ceil_div(rows, kStreamRows))) {}

  KVATTN_INLINE Trickle trickle(int step, int count) const {
    if (ahead_ == nullptr) return {reinterpret_cast<uintptr_t>(this), 0};
    return ahead_->trickle(ceil_div(step * share_, kWhole), count);
  }

 private:
  static constexpr int kWhole = 1024;

  Lookahead* ahead_;
  int share_;
};

// The rows go side by side, since each alone is a long chain of dependent steps.
template <int Rows>
void softmax_rows(const StreamSoftmax& job, int first_row) {
  const int count = job.count;
  const auto padded = static_cast<int>(round_up(count, kGroup));
  float* scores = job.scores + first_row * kStreamKeys;
  Weight* weights = job.weights + first_row;
  const auto terms = read<std::array<RowTerms, Rows>>(job.terms + first_row);
  const bool plain = job.softcap == 0 && job.bias == nullptr && count == padded;

  Quad peaks{};
  F32 earlier_peaks{};
  F32 earlier_totals{};
  unroll<Rows>([&](int row) KVATTN_LAMBDA {
    peaks[row] = splat(weights[row].peak);
    earlier_peaks = lane_indices() == row ? peaks[row] : earlier_peaks;
    earlier_totals = lane_indices() == row ? splat(weights[row].total) : earlier_totals;
  });
  const auto make_logits = [&](auto finish) KVATTN_LAMBDA {
    for (int key = 0; key < padded; key += kLanes) {
      unroll<Rows>([&](int row) KVATTN_LAMBDA {
        float* at = scores + row * kStreamKeys + key;
        const F32 logit =
            finish(mul_add(load(at), splat(terms[row].factor), splat(terms[row].offset)), row, key);
        store(at, logit);
        peaks[row] = max(peaks[row], logit);
      });
    }
  };
  if (plain) {
    make_logits([](F32 logit, int /*row*/, int /*key*/) KVATTN_LAMBDA { return logit; });
  } else {
    make_logits([&](F32 logit, int row, int key) KVATTN_LAMBDA {
      if (job.softcap != 0) logit = soft_cap(logit, job.softcap);
      if (job.bias != nullptr)
        logit = mul_add(load(job.bias + key), splat(terms[row].slope), logit);
      return lane_indices() < count - key ? logit : splat(kHidden);
    });
  }

  const F32 peak = across_four<max>(peaks);
  const F32 bases = finite_peak(peak);
  Quad sums{};
  for (int key = 0; key < padded; key += kLanes) {
    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      float* at = scores + row * kStreamKeys + key;
      const F32 weight = exp(load(at) - bases[row]);
      store(at, weight);
      sums[row] += weight;
    });
  }
  const F32 keep = exp(earlier_peaks - bases);
  const F32 totals = mul_add(earlier_totals, keep, across_four<add>(sums));
  unroll<Rows>([&](int row) KVATTN_LAMBDA {
    job.keep[first_row + row] = keep[row];
    weights[row] = {peak[row], totals[row]};
  });
}

inline void stream_softmax(const StreamSoftmax& job) {
  for_row_chunks(job.rows, [&](auto rows, int first) { softmax_rows<rows>(job, first); });
}

inline void merge_rows(Weight* weights, float* sums, const Weight* others, const float* other_sums,
                       int rows, int padded) {
  for (int row = 0; row < rows; ++row, sums += padded, other_sums += padded) {
    Weight& weight = weights[row];
    const Weight other = others[row];
    if (other.total == 0) continue;
    const float peak = weight.peak < other.peak ? other.peak : weight.peak;
    const F32 keep = exp(weight.peak - finite_peak(splat(peak)));
    const F32 share = exp(other.peak - finite_peak(splat(peak)));
    for (int i = 0; i < padded; i += kLanes)
      store(sums + i, mul_add(load(other_sums + i), share, load(sums + i) * keep));
    weight = {peak, weight.total * keep[0] + other.total * share[0]};
  }
}

// The products of Keys keys with each row, still spread over the lanes.
template <const Format& F, int Rows, int Keys>
KVATTN_INLINE auto multiply_keys(const std::byte* const* tokens, const CacheRows& keys,
                                 const float* queries, const Prefetcher& prefetcher) {
  constexpr int kLines = ceil_div(F.row_bytes(Keys * kLanes), kCacheLine);
  Trickle lines =
      prefetcher.trickle(F.row_bytes(Keys * kLanes) / kLines, keys.size / kLanes * kLines);
  const ptrdiff_t padded = round_up(keys.size, kGroup);
  Places<Keys> places;
  unroll<Keys>([&](int key)
                   KVATTN_LAMBDA { places[key] = opaque(tokens[key] + keys.head_offset); });
  std::array<const float*, Rows> rows;
  unroll<Rows>([&](int row) KVATTN_LAMBDA { rows[row] = opaque(queries + row * padded); });
  std::array<std::array<F32, Keys>, Rows> sums{};
  ptrdiff_t i = 0;
#pragma GCC unroll 2
  do {
    unroll<kLines>([&](int /*line*/) KVATTN_LAMBDA { lines.next(); });
    std::array<F32, Rows> own;
    unroll<Rows>([&](int row) KVATTN_LAMBDA { own[row] = load(rows[row] + i); });
    unroll<Keys>([&](int key) KVATTN_LAMBDA {
      const F32 values = load_floats<F>(places[key], i);
      unroll<Rows>([&](int row) KVATTN_LAMBDA {
        sums[row][key] = mul_add(own[row], values, sums[row][key]);
      });
    });
    i += kLanes;
  } while (i < keys.size);
  return sums;
}

template <const Format& F, int Rows>
void score_float_rows(const StreamScores& job, int first_row) {
  constexpr int kKeys = Rows >= 3 && kRegisters == 16 ? 2 : 4;  // as many sums as registers allow
  const CacheRows keys = job.keys;
  const float* queries = job.queries + first_row * round_up(keys.size, kGroup);
  const Prefetcher prefetcher(keys.ahead, job.rows);
  for (int first = 0; first < keys.count; first += kLanes) {
    std::array<std::array<F32, kLanes / kKeys>, Rows> partial;
#pragma GCC unroll 1
    for (int part = 0; part < kLanes / kKeys; ++part) {
      const auto sums = multiply_keys<F, Rows, kKeys>(keys.tokens + first + part * kKeys, keys,
                                                      queries, prefetcher);
      unroll<Rows>([&](int row) KVATTN_LAMBDA {
        partial[row][part] = across_each<add, kKeys>(sums[row].data());
      });
    }
    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      store(job.scores + (first_row + row) * kStreamKeys + first,
            across_each<add, kLanes, kKeys>(partial[row].data()) * kLoadFactor<F>);
    });
  }
}

template <const Format& F>
float score_floats(const StreamScores& job) {
  for_row_chunks(job.rows, [&](auto rows, int first) { score_float_rows<F, rows>(job, first); });
  return 0;
}

// Covers dimensions from `first` on, Vectors at a time, and what is left over with fewer.
template <const Format& F, int Rows, int Vectors>
void accumulate_float_rows(const StreamValues& job, int first_row, int first) {
  const CacheRows values = job.values;
  const ptrdiff_t padded = round_up(values.size, kGroup);
  const float* weights = job.weights + first_row * kStreamKeys;
  for (; first + Vectors * kLanes <= values.size; first += Vectors * kLanes) {
    Prefetcher prefetcher(values.ahead, job.rows);
    const int64_t offset = values.head_offset + F.row_bytes(first);
    std::array<std::array<F32, Vectors>, Rows> sums{};
    // Keys beyond the count have weights of 0.
    constexpr int kKeys = 8;
    constexpr int kLoadsPerLine = std::min<int>(kCacheLine / F.row_bytes(kLanes), kKeys * Vectors);
    Trickle lines = prefetcher.trickle(F.row_bytes(kLoadsPerLine * kLanes),
                                       round_up(values.count, kKeys) * Vectors / kLoadsPerLine);
    ptrdiff_t key = 0;
    do {
      const std::byte* const* tokens = opaque(values.tokens + key);
      const float* own = opaque(weights + key);
      unroll<kKeys * Vectors>([&](int n) KVATTN_LAMBDA {
        if (n % kLoadsPerLine == 0) lines.next();
        const F32 value = load_floats<F>(tokens[n / Vectors] + offset, n % Vectors * kLanes);
        unroll<Rows>([&](int row) KVATTN_LAMBDA {
          F32& sum = sums[row][n % Vectors];
          sum = mul_add(splat(own[row * kStreamKeys + n / Vectors]), value, sum);
        });
      });
      key += kKeys;
    } while (key < values.count);
    unroll<Rows>([&](int row) KVATTN_LAMBDA {
      float* to = opaque(job.sums + (first_row + row) * padded + first);
      const F32 keep = splat(job.keep[first_row + row]);
      unroll<Vectors>([&](int i) KVATTN_LAMBDA {
        store(to + i * kLanes, mul_add(load(to + i * kLanes), keep, sums[row][i] * kLoadFactor<F>));
      });
    });
  }
  if constexpr (Vectors > 1) {
    if (first < values.size) accumulate_float_rows<F, Rows, Vectors / 2>(job, first_row, first);
  }
}

template <const Format& F>
void accumulate_floats(const StreamValues& job) {
  for_row_chunks(job.rows, [&](auto rows, int first) {
    constexpr int kVectors = rows == 1 ? 8 : rows == 2 || kRegisters == 32 ? 4 : 2;
    accumulate_float_rows<F, rows, kVectors>(job, first, 0);
  });
}

}  // namespace
}  // namespace kvattn::cpu
