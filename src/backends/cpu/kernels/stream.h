// Decode kernels: what all formats share, and the f32 products over f32, f16 and bf16 rows.
// A lane is a dimension; up to kStreamRows rows share each load from the cache.
#pragma once

#include <type_traits>

#include "backends/cpu/kernels/floats.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kStreamRows = 4;

template <int N>
using Count = std::integral_constant<int, N>;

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

// Keeps a Lookahead in registers. Only a job's first chunk of rows moves it; the others find the
// tile in the cache, and prefetch a line that is there already.
class Prefetcher {
 public:
  KVATTN_INLINE Prefetcher(const CacheRows& rows, int first_row)
      : owner_(first_row == 0 ? rows.ahead : nullptr),
        at_(owner_ != nullptr ? owner_->at : reinterpret_cast<uintptr_t>(rows.tokens)),
        run_end_(owner_ != nullptr ? owner_->run_end : at_ + kCacheLine) {}
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  KVATTN_INLINE ~Prefetcher() {
    if (owner_ == nullptr) return;
    owner_->at = at_;
    owner_->run_end = run_end_;
  }

  template <int Bytes>
  KVATTN_INLINE void advance() {
    if (owner_ == nullptr) return;
    KVATTN_UNROLL
    for (int line = 0; line < Bytes; line += kCacheLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + line), 0, 2);
    }
    at_ += Bytes;
    if (at_ >= run_end_) [[unlikely]] {
      at_ += owner_->gap;
      run_end_ += owner_->run_stride;
    }
  }

 private:
  Lookahead* owner_;
  uintptr_t at_, run_end_;
};

inline void stream_softmax(const StreamSoftmax& job) {
  const int padded = static_cast<int>(round_up(job.count, kGroup));
  for (int row = 0; row < job.rows; ++row) {
    float* scores = job.scores + row * kStreamKeys;
    const RowTerms terms = job.terms[row];
    Weight& weight = job.weights[row];
    F32 peak = splat(weight.peak);
    for (int key = 0; key < padded; key += kLanes) {
      F32 logit = mul_add(load(scores + key), splat(terms.factor), splat(terms.offset));
      if (job.softcap != 0) logit = soft_cap(logit, job.softcap);
      if (job.bias != nullptr) logit = mul_add(load(job.bias + key), splat(terms.slope), logit);
      if (key + kLanes > job.count)
        logit = lane_indices() < job.count - key ? logit : splat(kHidden);
      store(scores + key, logit);
      peak = max(peak, logit);
    }
    peak = across<max>(peak);
    const F32 base = finite_peak(peak);
    F32 total{};
    for (int key = 0; key < padded; key += kLanes) {
      const F32 value = exp(load(scores + key) - base);
      store(scores + key, value);
      total += value;
    }
    const float keep = peak[0] == weight.peak ? 1 : exp(weight.peak - base)[0];
    job.keep[row] = keep;
    weight = {peak[0], weight.total * keep + across<add>(total)[0]};
  }
}

template <const Format& F, int Rows>
void score_float_rows(const StreamScores& job, int first_row) {
  constexpr int kKeys = Rows == 4 && kLanes < 16 ? 2 : 4;  // as many sums as registers allow
  const CacheRows keys = job.keys;
  const ptrdiff_t padded = round_up(keys.size, kGroup);
  const float* queries = job.queries + first_row * padded;
  Prefetcher prefetcher(keys, first_row);
  for (int first = 0; first < keys.count; first += kLanes) {
    std::array<Square, Rows> partial;
    for (int lane = 0; lane < kLanes; lane += kKeys) {
      std::array<const std::byte*, kKeys> rows;
      KVATTN_UNROLL
      for (int key = 0; key < kKeys; ++key)
        rows[key] = keys.tokens[first + lane + key] + keys.head_offset;
      std::array<std::array<F32, kKeys>, Rows> sums{};
      int i = 0;
      do {
        prefetcher.advance<F.row_bytes(kKeys * kLanes)>();
        KVATTN_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const F32 values = load_floats<F>(rows[key], i);
          KVATTN_UNROLL
          for (int row = 0; row < Rows; ++row) {
            sums[row][key] = mul_add(load(queries + row * padded + i), values, sums[row][key]);
          }
        }
        i += kLanes;
      } while (i < keys.size);
      KVATTN_UNROLL
      for (int n = 0; n < Rows * kKeys; ++n)
        partial[n / kKeys][lane + n % kKeys] = sums[n / kKeys][n % kKeys];
    }
    KVATTN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      store(job.scores + (first_row + row) * kStreamKeys + first, sum_each(partial[row].data()));
    }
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
    Prefetcher prefetcher(values, first_row);
    const int64_t offset = values.head_offset + F.row_bytes(first);
    std::array<std::array<F32, Vectors>, Rows> sums{};
    ptrdiff_t key = 0;
    do {
      prefetcher.advance<F.row_bytes(Vectors * kLanes)>();
      KVATTN_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        const F32 value = load_floats<F>(values.tokens[key] + offset, i * kLanes);
        KVATTN_UNROLL
        for (int row = 0; row < Rows; ++row) {
          sums[row][i] = mul_add(splat(weights[row * kStreamKeys + key]), value, sums[row][i]);
        }
      }
    } while (++key < values.count);
    KVATTN_UNROLL
    for (int n = 0; n < Rows * Vectors; ++n) {
      const int row = first_row + n / Vectors;
      float* to = job.sums + row * padded + first + n % Vectors * kLanes;
      store(to, mul_add(load(to), splat(job.keep[row]), sums[n / Vectors][n % Vectors]));
    }
  }
  if constexpr (Vectors > 1) {
    if (first < values.size) accumulate_float_rows<F, Rows, Vectors / 2>(job, first_row, first);
  }
}

template <const Format& F>
void accumulate_floats(const StreamValues& job) {
  for_row_chunks(job.rows, [&](auto rows, int first) {
    constexpr int kVectors = rows == 1 ? 8 : rows == 2 || kLanes == 16 ? 4 : 2;
    accumulate_float_rows<F, rows, kVectors>(job, first, 0);
  });
}

}  // namespace
}  // namespace kvattn::cpu
