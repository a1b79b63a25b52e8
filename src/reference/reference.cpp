#include "reference/reference.h"

#include <limits>
#include <optional>

#include "common/choice.h"
#include "core/float_mode.h"
#include "formats/codec.h"

namespace kvattn::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

using Values = std::array<float, kMaxHeadSize>;

class Row {
 public:
  Row(const Problem& problem, const RowIndex& at)
      : p_(problem),
        at_(at),
        sequence_(problem.sequence(at.batch)),
        slope_(problem.slope(at.head)) {
    decode_row(*p_.q.format, p_.q.row(at), p_.q.size, query_.data());
  }

  void attend() {
    const double sink = p_.sinks ? p_.sinks.scalar({0, at_.head, 0}) : kMinusInfinity;
    double peak = sink;
    for (int64_t key = 0; key < sequence_.keys; ++key) {
      peak = std::max(peak, logit(key).value_or(kMinusInfinity));
    }

    double total = sink == kMinusInfinity ? 0 : std::exp(sink - peak);
    std::array<double, kMaxHeadSize> sums{};
    for (int64_t key = 0; key < sequence_.keys; ++key) {
      const std::optional<double> visible = logit(key);
      if (!visible) continue;
      const double weight = std::exp(*visible - peak);
      const Values& value = cached(p_.v, key);
      for (int64_t i = 0; i < p_.v.size; ++i) sums[i] += weight * value[i];
      total += weight;
    }

    Values output{};
    for (int64_t i = 0; i < p_.v.size; ++i) {
      output[i] = total == 0 ? 0 : static_cast<float>(sums[i] / total);
    }
    encode_row(*p_.output.format, output.data(), p_.v.size, p_.output.row(at_));
    if (p_.log_sum_exp) write(p_.log_sum_exp.row(at_), static_cast<float>(peak + std::log(total)));
  }

 private:
  // Nothing if the query does not see the key.
  std::optional<double> logit(int64_t key) {
    const int64_t ahead = key - (sequence_.first_query + at_.token);
    if (ahead < -p_.window_left || ahead > p_.window_right || token_of(key) < 0)
      return std::nullopt;

    double bias = p_.biased_by_distance() ? -std::abs(static_cast<double>(ahead)) : 0;
    if (p_.mask) {
      float entry = 0;
      decode_row(*p_.mask.format, p_.mask_row(at_) + p_.mask.format->row_bytes(key), 1, &entry);
      if (entry == kMinusInfinity) return std::nullopt;
      bias = entry;
    }

    const Values& values = cached(p_.k, key);
    double dot = 0;
    for (int64_t i = 0; i < p_.k.size; ++i) dot += double{query_[i]} * values[i];
    double raw = p_.scale * dot + (p_.logit_offsets ? p_.logit_offsets.scalar(at_) : 0);
    if (p_.softcap != 0) raw = p_.softcap * std::tanh(raw / p_.softcap);
    return raw + slope_ * bias;
  }

  [[nodiscard]] int64_t token_of(int64_t key) const {
    return p_.key_rows ? p_.key_rows[p_.list_start(at_.batch) + key] : key;
  }

  const Values& cached(const View& cache, int64_t key) {
    RowIndex cell =
        p_.block_table ? p_.page_of(at_.batch, key) : RowIndex{at_.batch, 0, token_of(key)};
    cell.head = at_.head / (p_.q.heads / cache.heads);
    decode_row(*cache.format, cache.row(cell), cache.size, decoded_.data());
    return decoded_;
  }

  const Problem& p_;
  RowIndex at_;
  Sequence sequence_;
  double slope_;
  Values query_{};
  Values decoded_{};
};

class Reference final : public Backend {
 public:
  [[nodiscard]] Target target() const override { return kTarget; }
  [[nodiscard]] const char* device_name() const override { return "host"; }
  [[nodiscard]] int threads_for(int /*requested*/) const override { return 1; }

  [[nodiscard]] Plan plan(const Problem& /*problem*/, int /*threads*/) const override {
    return {.engine = "rows", .key_arithmetic = "f64", .value_arithmetic = "f64", .items = 1};
  }

  void prepare(const Plan& /*plan*/) const override {}

  Outcome run(const Problem& problem, const Plan& /*plan*/, const Execution& how) const override {
    const FloatMode mode(Subnormals::keep);
    bool cancelled = false;
    for (int64_t batch = 0; problem.queries > 0 && batch < problem.batches; ++batch) {
      const Range tokens = problem.tokens(batch);
      for_each_row({1, problem.q.heads, tokens.size()}, [&](const RowIndex& at) {
        cancelled = cancelled || how.cancellation.requested();
        if (!cancelled) Row(problem, {batch, at.head, tokens.begin + at.token}).attend();
      });
    }
    return cancelled ? Outcome::cancelled : Outcome::finished;
  }
};

}  // namespace

std::unique_ptr<Backend> create(const kva_context_options& options) {
  if (options.variant != nullptr) choose("variant", options.variant, {kTarget.variant});
  return std::make_unique<Reference>();
}

}  // namespace kvattn::reference
