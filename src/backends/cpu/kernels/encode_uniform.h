// Encodes a page's rows in a uniform format. A lane is a row.
//
// Each row tries a few steps, and keeps the levels that point most nearly its own way. Its scale
// then keeps its product with itself; the least-squares scale would shrink logits and outputs. With
// the factors of feedback.h, both go by the queries' measure: a row x counts as sqrt(D) * U * x'.
#pragma once

#include "backends/cpu/kernels/encode.h"
#include "core/sealing.h"

namespace kvattn::cpu {
namespace {

class UniformEncoder {
 public:
  static constexpr int kRows = 4 * kLanes;

  // For the job's rows from `first` on.
  UniformEncoder(const UniformJob& job, ptrdiff_t first)
      : job_(job),
        first_(first),
        top_(static_cast<float>((1 << job.bits) - 1)),
        values_(job.scratch),
        trial_(values_ + job.size * kRows),
        levels_(trial_ + job.size * kRows) {}

  void run() {
    // The top level's value, over the row's peak.
    constexpr std::array<std::array<float, 5>, 4> kReaches{{{0.5F, 0.57F, 0.64F, 0.71F, 0.78F},
                                                            {0.72F, 0.78F, 0.84F, 0.9F, 0.96F},
                                                            {0.8F, 0.86F, 0.92F, 0.98F, 1.04F},
                                                            {0.88F, 0.92F, 0.96F, 1, 1.04F}}};
    const Quad peaks = load_rows();
    const Quad squares = weigh_rows();
    Quad least_errors;
    least_errors.fill(splat(std::numeric_limits<float>::infinity()));
    Quad scales{};
    for (const float reach : kReaches[job_.bits - 2]) {
      const Sums sums = round(top_ / reach);
      for (int i = 0; i < 4; ++i) {
        const F32 scale = near_step(squares[i] / sums.products[i], reach / top_);
        const F32 error = (scale * sums.squares[i] - 2 * sums.products[i]) * scale;
        const I32 is_better = error < least_errors[i];
        least_errors[i] = is_better ? error : least_errors[i];
        scales[i] = is_better ? scale * peaks[i] : scales[i];
        for (ptrdiff_t at = i * kLanes; at < job_.size * kRows; at += kRows)
          store(levels_ + at, is_better ? load(trial_ + at) : load(levels_ + at));
      }
    }
    write_rows(scales);
  }

 private:
  // Of levels with values, and with themselves.
  struct Sums {
    Quad products, squares;
  };

  // If queries all point one way and a row hardly does, the ratio that gives its scale is noise.
  static F32 near_step(F32 scale, float step) {
    const F32 above = scale > 0.75F * step ? scale : splat(0.75F * step);
    return above < 1.33F * step ? above : splat(1.33F * step);
  }

  // Divides each by its peak, and returns those.
  [[nodiscard]] Quad load_rows() const {
    Quad peaks{};
    for (ptrdiff_t row = 0; row < kRows; row += kLanes) {
      F32& peak = peaks[row / kLanes];
      for (ptrdiff_t dimension = 0; dimension < job_.size; dimension += kLanes) {
        Square square;
        for (int i = 0; i < kLanes; ++i)
          square[i] = load(job_.rows + (first_ + row + i) * job_.stride + dimension);
        transpose(square);
        for (int i = 0; i < kLanes; ++i) {
          store(values_ + (dimension + i) * kRows + row, square[i]);
          peak = max(peak, abs(square[i]));
        }
      }
      const F32 inverse = 1 / (peak + kTiny);
      for (ptrdiff_t at = row; at < job_.size * kRows; at += kRows) {
        store(values_ + at, load(values_ + at) * inverse);
        store(levels_ + at, splat(1.0F));
      }
    }
    return peaks;
  }

  // A channel's entry of D, and what U adds to it from the later channels of some rows.
  struct Terms {
    F32 weight;
    Quad later;
  };
  [[nodiscard]] KVATTN_INLINE Terms terms_of(ptrdiff_t channel, const float* rows) const {
    if (job_.factors == nullptr) return {splat(1.0F), {}};
    const ptrdiff_t first = round_down(channel, kMomentBlock);
    const ptrdiff_t size = std::min<ptrdiff_t>(kMomentBlock, job_.size - first);
    const float* shares = job_.factors + first * kMomentBlock + (channel - first) * size;
    Terms terms{splat(shares[channel - first]), {}};
    for (ptrdiff_t later = first + size - 1; later > channel; --later) {
      const F32 share = splat(shares[later - first]);
      unroll<4>([&](int i) KVATTN_LAMBDA {
        terms.later[i] = mul_add(load(rows + later * kRows + i * kLanes), share, terms.later[i]);
      });
    }
    return terms;
  }

  // Multiplies them by U, and returns their products with themselves.
  [[nodiscard]] Quad weigh_rows() const {
    Quad squares{};
    for (ptrdiff_t channel = 0; channel < job_.size; ++channel) {
      const Terms terms = terms_of(channel, values_);
      unroll<4>([&](int i) KVATTN_LAMBDA {
        float* at = values_ + channel * kRows + i * kLanes;
        const F32 value = load(at) + terms.later[i];
        store(at, value);
        squares[i] = mul_add(value * terms.weight, value, squares[i]);
      });
    }
    return squares;
  }

  // The nearest odd integer up to the top level, and one of those for NaN too.
  [[nodiscard]] KVATTN_INLINE F32 nearest_level(F32 steps) const {
    const F32 above = steps > -top_ ? steps : splat(-top_);
    const F32 within = above < top_ ? above : splat(top_);
    const F32 code = (mul_add(within, splat(0.5F), splat(top_ / 2)) + kRounder) - kRounder;
    return mul_add(code, splat(2.0F), splat(-top_));
  }

  [[nodiscard]] Sums round(float steps_to_peak) const {
    Sums sums{};
    for (ptrdiff_t channel = job_.size - 1; channel >= 0; --channel) {
      const Terms terms = terms_of(channel, trial_);
      unroll<4>([&](int i) KVATTN_LAMBDA {
        const ptrdiff_t at = channel * kRows + i * kLanes;
        const F32 value = load(values_ + at);
        const F32 level = nearest_level(mul_add(value, splat(steps_to_peak), -terms.later[i]));
        store(trial_ + at, level);
        const F32 reached = level + terms.later[i];
        sums.products[i] = mul_add(reached * terms.weight, value, sums.products[i]);
        sums.squares[i] = mul_add(reached * terms.weight, reached, sums.squares[i]);
      });
    }
    return sums;
  }

  void write_rows(const Quad& scales) const {
    const int bits = job_.bits;
    for (ptrdiff_t i = 0; i < 4; ++i) {
      std::byte* const* out = job_.out + first_ + i * kLanes;
      const I32 halves =
          narrow<Encoding::f16>(scales[i] < 65504 ? abs(scales[i]) : splat(65504.0F));
      for (int row = 0; row < kLanes; ++row) write(out[row], static_cast<uint16_t>(halves[row]));
      // Sixteen codes fill whole pairs of bytes, so they pass through a queue of 32 bits.
      U32 waiting{};
      for (ptrdiff_t dimension = 0, count = 0, at = 2; dimension < job_.size; ++dimension) {
        const F32 level = load(levels_ + dimension * kRows + i * kLanes);
        waiting |= as<U32>(truncate((level + top_) * 0.5F)) << count;
        count += bits;
        if (count < 16) continue;
        for (int row = 0; row < kLanes; ++row)
          write(out[row] + at, static_cast<uint16_t>(waiting[row]));
        waiting >>= 16;
        count -= 16;
        at += 2;
      }
    }
  }

  const UniformJob& job_;
  ptrdiff_t first_;
  float top_;
  float* values_;  // [dimension][row], as are the next two
  float* trial_;
  float* levels_;
};

inline void encode_uniform(const UniformJob& job) {
  for (ptrdiff_t first = 0; first < kPageTokens; first += UniformEncoder::kRows)
    UniformEncoder(job, first).run();
}

}  // namespace
}  // namespace kvattn::cpu
