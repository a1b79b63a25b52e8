// The two engines, and what they share above the kernels.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/team.h"

namespace kvattn::cpu {

struct Engine {
  const char* name;
  Plan (*plan)(const Problem&, const Kernels&, int threads);
  Outcome (*run)(const Problem&, const Kernels&, const Plan&, std::byte* workspace, Team&);
};

extern const Engine kPrefill;
extern const Engine kDecode;

constexpr int padded_size(int64_t size) { return static_cast<int>(round_up(size, kGroup)); }

// The piece at `index` when a sequence's rows are cut into pieces of `step`. It may be empty.
inline Range piece_of_rows(const Problem& problem, int64_t batch, int64_t index, int64_t step) {
  const Range rows = problem.rows(batch);
  return piece(index, step, rows.size()).shifted(rows.begin);
}

inline RowIndex row_index(const Problem& problem, int64_t batch, int64_t group, int64_t row) {
  return {batch, group * problem.group_size + row % problem.group_size, row / problem.group_size};
}

// Gives a row of Q as padded f32, in the order of K's decoder.
void load_query(const Problem& problem, const Kernels& kernels, const RowIndex& at, Order order,
                float* out);

// Writes the output for padded sums that are in the order of V's decoder. Changes `sums`.
void finish_row(const Problem& problem, const RowIndex& at, Order order, Weight weight,
                float* sums);

}  // namespace kvattn::cpu
