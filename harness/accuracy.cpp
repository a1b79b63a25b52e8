#include "harness/accuracy.h"

#include <algorithm>
#include <cmath>

namespace kvattn::harness {
namespace {

// Near its underflow f32 has no relative accuracy, so smaller rows count as this large.
constexpr double kLeastEnergy = 1e-60;

double ratio(double error, double scale) {
  if (error == 0) return 0;
  return std::isnan(error / scale) ? INFINITY : error / scale;
}

}  // namespace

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
  const bool hard =
      data == Data::outlier_channels || data == Data::loud_values || data == Data::rotary_bias;
  if (attention.precision == KVA_PRECISION_EXACT) return hard ? 1e-8 : 1e-10;
  if (is_narrow(attention.k.format) || is_narrow(attention.v.format)) return hard ? 5e-4 : 2e-4;
  return hard ? 1e-4 : 1e-5;
}

}  // namespace kvattn::harness
