#include "backends/cpu/engine.h"

namespace kvattn::cpu {

using Group = std::array<float, kGroup>;

void load_query(const Problem& problem, const Kernels& kernels, const RowIndex& at,
                const Order& order, float* out) {
  const auto size = static_cast<int>(problem.q.size);
  kernels.of(*problem.q.format).to_floats(problem.q.row(at), size, out);
  if (order == kNaturalOrder) return;
  for (float* group = out; group < out + size; group += kGroup) {
    const auto natural = read<Group>(group);
    for (int position = 0; position < kGroup; ++position)
      group[position] = natural[order[position]];
  }
}

void finish_row(const Problem& problem, const RowIndex& at, const Order& order, Weight weight,
                float* sums) {
  if (order != kNaturalOrder) {
    for (float* group = sums; group < sums + problem.v.size; group += kGroup) {
      const auto ordered = read<Group>(group);
      for (int position = 0; position < kGroup; ++position)
        group[order[position]] = ordered[position];
    }
  }
  Destination{problem.output, problem.log_sum_exp, problem.sinks}.finish(at, weight, sums);
}

}  // namespace kvattn::cpu
