// What rounding a key should spare: the directions in which queries have been large.
//
// With G the queries' second moment, a key's error e costs its logits e * G * e'. If G = U' * D * U
// with ones on the diagonal of the upper triangle U, that is a weighted sum of the squares of
// U * e'. So channels are rounded from the last to the first, and each makes up for the errors of
// the later ones, as in GPTQ.
#pragma once

#include "backends/cpu/kernels/rotate.h"

namespace kvattn::cpu {
namespace {

inline constexpr float kMomentDecay = 0.9F;  // for each page
// Later queries are unlike these, so each channel gets this share of its own moment on top, and of
// the mean one.
inline constexpr float kOwnDamping = 0.5F, kCommonDamping = 1e-4F;

inline void add_query_moments(const FeedbackJob& job) {
  for (ptrdiff_t i = 0; i < job.size; i += 4) {
    for (ptrdiff_t j = i / kLanes * kLanes; j < job.size; j += kLanes) {
      Quad sums{};
      for (ptrdiff_t query = 0; query < job.query_count; ++query) {
        const float* row = job.queries + query * job.stride;
        unroll<4>([&](int n) KVATTN_LAMBDA {
          sums[n] = mul_add(splat(row[i + n]), load(row + j), sums[n]);
        });
      }
      unroll<4>([&](int n) KVATTN_LAMBDA { store(job.factor + (i + n) * job.size + j, sums[n]); });
    }
  }
}

// Leaves D on the diagonal, and U above it. Pivots are at least `least`, unless rounding has spoilt
// them.
inline void factor_moments(float* matrix, ptrdiff_t size, float least) {
  for (ptrdiff_t j = 0; j < size; ++j) {
    float* pivot_row = matrix + j * size;
    pivot_row[j] = std::max(pivot_row[j], least);
    const float inverse = 1 / pivot_row[j];
    for (ptrdiff_t k = j + 1; k < size; ++k) {
      float* row = matrix + k * size;
      const F32 share = splat(-pivot_row[k] * inverse);
      for (ptrdiff_t i = k / kLanes * kLanes; i < size; i += kLanes)
        store(row + i, mul_add(load(pivot_row + i), share, load(row + i)));
    }
    for (ptrdiff_t i = j + 1; i < size; ++i) pivot_row[i] *= inverse;
  }
}

inline void prepare_feedback(const FeedbackJob& job) {
  const ptrdiff_t size = job.size;
  float* matrix = job.factor;
  add_query_moments(job);
  float trace = 0;
  for (ptrdiff_t i = 0, at = 0; i < size; ++i) {
    for (ptrdiff_t j = i; j < size; ++j, ++at) {
      const float earlier = job.earlier == nullptr ? 0 : kMomentDecay * job.earlier[at];
      job.moments[at] = matrix[j * size + i] = matrix[i * size + j] += earlier;
    }
    trace += matrix[i * size + i];
  }
  const float floor = kCommonDamping * trace / static_cast<float>(size) + 1e-20F;
  for (ptrdiff_t i = 0; i < size; ++i)
    matrix[i * size + i] = matrix[i * size + i] * (1 + kOwnDamping) + floor;

  const auto rotate_rows = [&] {
    rotate_row(matrix, job.size * job.size, job.rotation, Direction::forward);
  };
  rotate_rows();
  for (ptrdiff_t i = 0; i < size; ++i) {
    for (ptrdiff_t j = 0; j < i; ++j) std::swap(matrix[i * size + j], matrix[j * size + i]);
  }
  rotate_rows();
  factor_moments(matrix, size, floor);
}

}  // namespace
}  // namespace kvattn::cpu
