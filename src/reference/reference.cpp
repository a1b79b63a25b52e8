#include "reference/reference.h"

#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "common/choice.h"
#include "core/float_mode.h"
#include "core/listed_rows.h"
#include "formats/codec.h"

namespace kvattn::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// A block's queries and sums are on the stack, and these bound them.
constexpr int64_t kBlockValues = 4 * kMaxHeadSize;
constexpr int64_t kMostBlockRows = 32;

void widen(const View& view, const RowIndex& at, double* wide) {
  std::array<float, kMaxHeadSize> values;
  decode_row(*view.format, view.row(at), view.size, values.data());
  std::copy_n(values.begin(), view.size, wide);
}

// In several sums, so that no addition waits for the one before it.
double dot(const double* a, const double* b, int64_t size) {
  constexpr int64_t kSums = 8;
  std::array<double, kSums> sums{};
  int64_t i = 0;
  for (; i + kSums <= size; i += kSums) {
    for (int64_t j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// The K or V of one head of one sequence. It keeps the last row that it decoded.
class CachedHead {
 public:
  CachedHead(const Problem& problem, const View& cache, int64_t batch, int64_t query_head)
      : p_(problem),
        cache_(cache),
        batch_(batch),
        query_head_(query_head),
        head_(query_head / (p_.q.heads / cache.heads)) {}

  // Negative for the padding in a row list.
  [[nodiscard]] int64_t token_of(int64_t key) const {
    return p_.key_rows ? p_.key_rows[p_.list_start(batch_) + key] : key;
  }

  const double* row(int64_t key) {
    if (std::exchange(key_, key) == key) return values_.data();
    if (p_.listed_rows != nullptr) {
      const bool is_keys = &cache_ == &p_.k || p_.listed_rows->is_latent();
      decode_listed(p_.listed_rows->find(is_keys, {batch_, head_, token_of(key)}));
    } else {
      RowIndex cell = p_.block_table ? p_.page_of(batch_, key) : RowIndex{batch_, 0, token_of(key)};
      cell.head = head_;
      widen(cache_, cell, values_.data());
      if (&cache_ == &p_.k && p_.key_means) add_mean(p_.key_mean(batch_, query_head_, key));
    }
    return values_.data();
  }

 private:
  void decode_listed(const StoredRow& row) {
    std::array<float, kMaxHeadSize> stored{};
    decode_row(*row.format, row.data, row.size, stored.data());
    std::ranges::copy(stored, values_.begin());
    if (row.mean != nullptr) add_mean(row.mean);
    rotate_runs(values_.data(), cache_.size, row.rotation, Direction::forward);
  }

  void add_mean(const std::byte* mean) {
    for (int64_t i = 0; i < cache_.size; ++i) values_[i] += from_f16(read<uint16_t>(mean + 2 * i));
  }

  const Problem& p_;
  const View& cache_;
  int64_t batch_, query_head_, head_, key_ = -1;
  std::array<double, kMaxHeadSize> values_{};
};

// Rows of one group of heads. They go through the keys together, so as to share the decoding.
class Block {
 public:
  static int64_t most_rows(const Problem& problem) {
    return std::min(kMostBlockRows, kBlockValues / (problem.k.size + problem.v.size));
  }

  // `rows` are numbered as in Problem::rows.
  Block(const Problem& problem, int64_t batch, int64_t group, Range rows)
      : p_(problem),
        sequence_(p_.sequence(batch)),
        k_(p_, p_.k, batch, group * p_.group_size),
        v_(p_, p_.v, batch, group * p_.group_size),
        count_(rows.size()) {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t number = rows.begin + i;
      Row& row = rows_[i];
      row.at = {batch, group * p_.group_size + number % p_.group_size, number / p_.group_size};
      row.slope = p_.slope(row.at.head);
      row.offset = p_.logit_offsets ? p_.logit_offsets.scalar(row.at) : 0;
      row.sink = row.max = p_.sinks ? p_.sinks.scalar({0, row.at.head, 0}) : kMinusInfinity;
      row.query = &values_[i * (p_.k.size + p_.v.size)];
      row.sums = row.query + p_.k.size;
      widen(p_.q, row.at, row.query);
    }
  }

  void attend() {
    for_each_logit(
        [](Row& row, int64_t /*key*/, double logit) { row.max = std::max(row.max, logit); });
    for_each_logit([&](Row& row, int64_t key, double logit) {
      const double weight = std::exp(logit - row.max);
      const double* value = v_.row(key);
      for (int64_t i = 0; i < p_.v.size; ++i) row.sums[i] += weight * value[i];
      row.total += weight;
    });
    for (const Row& row : rows()) finish(row);
  }

 private:
  struct Row {
    RowIndex at;
    double slope, offset, sink, max, total;
    double* query;
    double* sums;
  };

  std::span<Row> rows() { return std::span(rows_).first(count_); }

  void for_each_logit(const auto& visit) {
    for (int64_t key = sequence_.begin; key < sequence_.keys; ++key) {
      for (Row& row : rows()) {
        if (const std::optional<double> visible = logit(row, key)) visit(row, key, *visible);
      }
    }
  }

  // Nothing if the query does not see the key.
  std::optional<double> logit(const Row& row, int64_t key) {
    const int64_t ahead = key - (sequence_.first_query + row.at.token);
    if (ahead < -p_.window_left || ahead > p_.window_right || k_.token_of(key) < 0)
      return std::nullopt;

    double bias = p_.biased_by_distance() ? -std::abs(static_cast<double>(ahead)) : 0;
    if (p_.mask) {
      float entry = 0;
      decode_row(*p_.mask.format, p_.mask_row(row.at) + p_.mask.format->row_bytes(key), 1, &entry);
      if (entry == kMinusInfinity) return std::nullopt;
      bias = entry;
    }

    double raw = p_.scale * dot(row.query, k_.row(key), p_.k.size) + row.offset;
    if (p_.softcap != 0) raw = p_.softcap * std::tanh(raw / p_.softcap);
    return raw + row.slope * bias;
  }

  void finish(const Row& row) const {
    const double total =
        row.total + (row.sink == kMinusInfinity ? 0 : std::exp(row.sink - row.max));
    std::array<float, kMaxHeadSize> output{};
    for (int64_t i = 0; i < p_.v.size; ++i) {
      output[i] = total == 0 ? 0 : static_cast<float>(row.sums[i] / total);
    }
    encode_row(*p_.output.format, output.data(), p_.v.size, p_.output.row(row.at));
    if (p_.log_sum_exp)
      write(p_.log_sum_exp.row(row.at), static_cast<float>(row.max + std::log(total)));
  }

  const Problem& p_;
  Sequence sequence_;
  CachedHead k_, v_;
  int64_t count_;
  std::array<Row, kMostBlockRows> rows_{};
  std::array<double, kBlockValues> values_{};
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
    const int64_t step = Block::most_rows(problem);
    for (int64_t batch = 0; problem.queries > 0 && batch < problem.batches; ++batch) {
      const Range tokens = problem.tokens(batch);
      const int64_t end = tokens.end * problem.group_size;
      for (int64_t group = 0; group < problem.groups(); ++group) {
        for (int64_t first = tokens.begin * problem.group_size; first < end; first += step) {
          if (how.cancellation.requested()) return Outcome::cancelled;
          Block(problem, batch, group, {first, std::min(first + step, end)}).attend();
        }
      }
    }
    return Outcome::finished;
  }
};

}  // namespace

std::unique_ptr<Backend> create(const kva_context_options& options) {
  if (options.variant != nullptr) choose("variant", options.variant, {kTarget.variant});
  return std::make_unique<Reference>();
}

}  // namespace kvattn::reference
