#include "harness/accuracy.h"

#include <algorithm>
#include <cmath>
#include <list>

namespace kvattn::harness {
namespace {

// Near its underflow f32 has no relative accuracy, so smaller rows count as this large.
constexpr double kLeastEnergy = 1e-60;

double ratio(double error, double scale) {
  if (error == 0) return 0;
  return std::isnan(error / scale) ? INFINITY : error / scale;
}

bool is_narrow(kva_format format) {
  const kva_format_info info = kva::describe(format);
  return info.block_bytes < info.block_values;
}

}  // namespace

kva_context_options options_for(const kva_target_info& target, int threads) {
  return {.struct_size = sizeof(kva_context_options),
          .backend = target.backend,
          .device = target.device,
          .variant = target.variant,
          .threads = threads,
          .allow_software = 1};
}

std::vector<kva_target_info> targets_on(std::optional<int> device) {
  std::vector<kva_target_info> targets = kva::targets();
  for (kva_target_info& target : targets) {
    if (!device || !is_gpu(target.backend)) continue;
    target.device = *device;
    target.unavailable = nullptr;
    try {
      const kva::Context trial(options_for(target, 1));
    } catch (const kva::Error& error) {
      static std::list<std::string> reasons;
      target.unavailable = reasons.emplace_back(error.what()).c_str();
    }
  }
  return targets;
}

std::vector<kva::Context> available_contexts(int threads, std::optional<kva_backend> only,
                                             std::optional<int> device) {
  std::vector<kva::Context> contexts;
  for (const kva_target_info& target : targets_on(device)) {
    if (target.unavailable != nullptr || target.backend == KVA_BACKEND_REFERENCE) continue;
    if (only.value_or(target.backend) == target.backend)
      contexts.emplace_back(options_for(target, threads));
  }
  return contexts;
}

double Errors::share_of(double bound) const {
  // An error in the logits moves the output and the log-sum-exp alike.
  return std::max({mean, worst / 10, log_sum_exp * log_sum_exp / 10}) / bound;
}

Errors compare(const Answer& answer, const Answer& expected) {
  Errors errors;
  const size_t rows = expected.output.size() / expected.size;
  for (size_t row = 0; row < rows; ++row) {
    double difference = 0;
    double energy = 0;
    for (size_t i = row * expected.size; i < (row + 1) * expected.size; ++i) {
      const double wanted = expected.output[i];
      difference += std::pow(answer.output.at(i) - wanted, 2);
      energy += wanted * wanted;
    }
    if (energy > 0) energy = std::max(energy, kLeastEnergy);
    errors.mean += ratio(difference, energy) / static_cast<double>(rows);
    errors.worst = std::max(errors.worst, ratio(difference, energy));
  }
  for (size_t row = 0; row < expected.log_sum_exp.size(); ++row) {
    const double wanted = expected.log_sum_exp[row];
    if (answer.log_sum_exp.at(row) == wanted) continue;
    errors.log_sum_exp = std::max(
        errors.log_sum_exp,
        ratio(std::abs(answer.log_sum_exp[row] - wanted), std::max(1.0, std::abs(wanted))));
  }
  return errors;
}

double error_bound(const kva_attention& attention, Data data) {
  const bool hard = data == Data::outlier_channels || data == Data::loud_values;
  if (attention.precision == KVA_PRECISION_EXACT) return hard ? 1e-8 : 1e-10;
  if (is_narrow(attention.k.format) || is_narrow(attention.v.format)) return hard ? 5e-4 : 2e-4;
  return hard ? 1e-4 : 1e-5;
}

}  // namespace kvattn::harness
