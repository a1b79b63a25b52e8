#include "backends/cpu/engine.h"

namespace kvattn::cpu {

using Run = std::array<float, kMaxBlockValues>;

void load_query(const Problem& problem, const Kernels& kernels, const RowIndex& at, Order order,
                float* out) {
  const auto size = static_cast<int>(problem.q.size);
  kernels.of(*problem.q.format).to_floats(problem.q.row(at), size, out);
  for (float* run = out; !order.empty() && run < out + size; run += order.size()) {
    Run natural;
    std::copy_n(run, order.size(), natural.data());
    for (size_t position = 0; position < order.size(); ++position)
      run[position] = natural[order[position]];
  }
}

void finish_row(const Problem& problem, const RowIndex& at, Order order, Weight weight,
                float* sums) {
  for (float* run = sums; !order.empty() && run < sums + problem.v.size; run += order.size()) {
    Run ordered;
    std::copy_n(run, order.size(), ordered.data());
    for (size_t position = 0; position < order.size(); ++position)
      run[order[position]] = ordered[position];
  }
  Destination{problem.output, problem.log_sum_exp, problem.sinks}.finish(at, weight, sums);
}

}  // namespace kvattn::cpu
