#include <fmt/format.h>

#include <list>

#include "fuzz.h"

namespace kvattn::fuzz {
namespace {

using Use = Operand::Use;

class Trial {
 public:
  explicit Trial(Input& input) : in_(input), context_(input.context()) {
    make_queries_and_cache();
    make_options();
    make_indices();
  }

  void run() {
    const kva_status planned = kva_plan_attention(context_.get(), &call_, &plan_);
    const kva_status expected = kva_attend(reference().get(), &call_, nullptr);
    const Answer wanted = expected == KVA_OK ? answer() : Answer();
    for (Operand* written : {&output_, &log_sum_exp_})
      std::ranges::fill(written->bytes, kUnwritten);

    std::vector<std::byte> workspace;
    kva_launch launch{.struct_size = sizeof launch};
    if (expected == KVA_OK && in_.one_in(2)) {
      const int64_t offset = in_.between(0, 63);
      workspace.assign(offset + plan_.workspace_bytes, std::byte{0xFF});
      launch.workspace = {.handle = workspace.data(), .offset = offset};
      launch.workspace_bytes = plan_.workspace_bytes;
    }
    expect(kva_attend(context_.get(), &call_, &launch) == expected, "the reference's status");
    if (expected == KVA_OK) {
      expect(planned == KVA_OK, "what runs has a plan");
      judge(answer(), wanted);
      return;
    }
    expect(expected == KVA_INVALID_ARGUMENT || expected == KVA_UNSUPPORTED, "a plain refusal");
    for (const Operand* written : {&output_, &log_sum_exp_})
      expect(std::ranges::count(written->bytes, kUnwritten) == std::ssize(written->bytes),
             "nothing is written");
  }

 private:
  static constexpr std::byte kUnwritten{0x55};

  int64_t size_for(kva_format format) {
    const int64_t block = kva::describe(format).block_values;
    const int64_t least = in_.one_in(10) ? in_.between(1, 1024) : in_.between(1, 130);
    const int64_t step = std::max(block, in_.any_of<int64_t>({16, 8, 1}));
    return (least + step - 1) / step * step;
  }

  void fill_cache(const Operand& cache) {
    const float spread = in_.any_of({1.0F, 1.0F, 1e-3F, 300.0F});
    const float shift = in_.any_of({0.0F, 0.0F, 5.0F});
    if (in_.one_in(4)) return cache.scramble(in_, !in_.one_in(3));
    cache.fill([&](const Index&) { return shift + spread * in_.normal(); });
  }

  void make_queries_and_cache() {
    batches_ = in_.any_of({1, 1, 1, 2, 3, 0});
    const int64_t kv_heads = in_.between(1, 3);
    const int64_t heads = kv_heads * in_.any_of({1, 2, 3, 4, 5, 7, 17});
    const int64_t queries = in_.one_in(2) ? in_.between(0, 9) : in_.between(1, 1 + 140 / heads);
    const kva_format k_format = in_.any_format();
    const kva_format v_format = in_.any_format();
    const int64_t k_size = size_for(k_format);
    const int64_t v_size = size_for(v_format);
    is_ragged_ = in_.one_in(6);
    rows_ = {is_ragged_ ? 1 : batches_, heads, queries, k_size};
    // Few enough that the reference is quick.
    const int64_t work = std::max<int64_t>(rows_.batches * heads * queries, 8) * (k_size + v_size);
    keys_ = in_.between(0, std::clamp<int64_t>((in_.one_in(8) ? 2000000 : 200000) / work, 3, 1200));

    kva::Shape cache{batches_, kv_heads, keys_, k_size};
    if (in_.one_in(4)) {
      cache = {in_.between(1, 4), kv_heads, in_.any_of({16, 1, 5, 128}), k_size};
      keys_ = (keys_ + cache.tokens - 1) / cache.tokens * cache.tokens;
      call_.block_table = indices(batches_ * keys_ / cache.tokens, 0, cache.batches - 1);
    } else if (in_.one_in(4)) {
      cache = {in_.any_of<int64_t>({1, batches_}), kv_heads, in_.between(0, keys_ + 9), k_size};
      call_.key_rows = indices(batches_ * keys_, in_.any_of<int64_t>({-1, -1 - cache.tokens}),
                               cache.tokens - 1, in_.one_in(3));
    }
    q_ = {in_, in_.float_format(), rows_};
    q_.fill([&](const Index&) { return in_.normal(); });
    k_ = {in_, k_format, cache};
    fill_cache(k_);
    call_.v = k_.tensor;
    if (!in_.one_in(8)) {
      v_ = {in_, v_format, {cache.batches, in_.one_in(8) ? 1 : kv_heads, cache.tokens, v_size}};
      fill_cache(v_);
      call_.v = v_.tensor;
    }
    output_ = {in_,
               in_.float_format(),
               {rows_.batches, heads, queries, v_.tensor.format == 0 ? k_size : v_size},
               Use::written};
    call_.q = q_.tensor;
    call_.k = k_.tensor;
    call_.output = output_.tensor;
  }

  void make_options() {
    const kva::Shape scalars{rows_.batches, rows_.heads, rows_.tokens};
    if (in_.one_in(2)) log_sum_exp_ = {in_, KVA_FORMAT_F32, scalars, Use::written};
    if (in_.one_in(5)) offsets_ = {in_, KVA_FORMAT_F32, scalars};
    if (in_.one_in(5)) sinks_ = {in_, KVA_FORMAT_F32, {.heads = rows_.heads}};
    for (const Operand* logits : {&offsets_, &sinks_})
      logits->fill([&](const Index&) { return 3 * in_.normal(); });
    if (in_.one_in(3)) make_mask();
    call_.log_sum_exp = log_sum_exp_.tensor;
    call_.logit_offsets = offsets_.tensor;
    call_.sinks = sinks_.tensor;
    call_.mask = mask_.tensor;

    key_peak_ = greatest_magnitude(k_.values());
    const double usual = kva_usual_scale(rows_.size) * 3 / std::clamp(key_peak_, 1e-9, 1e9);
    call_.scale = in_.mostly_float(usual * in_.any_of({1.0, 1.0, 6.0, -1.0}));
    call_.softcap = in_.mostly_float(in_.any_of({0.0F, 0.0F, 0.0F, 0.5F, 30.0F}));
    call_.alibi_max_bias = in_.mostly_float(in_.any_of({0.0F, 0.0F, 0.0F, 8.0F}));
    call_.precision = static_cast<kva_precision>(in_.mostly(in_.between(0, 1)));
    call_.window = static_cast<kva_window>(in_.mostly(in_.between(0, 2)));
    for (int64_t* reach : {&call_.window_left, &call_.window_right})
      *reach = in_.mostly(call_.window == KVA_WINDOW_SLIDING ? in_.between(0, keys_) : 0);
  }

  void make_mask() {
    mask_ = {in_,
             in_.float_format(),
             {in_.any_of<int64_t>({1, batches_}), in_.any_of<int64_t>({1, rows_.heads}),
              rows_.tokens + in_.between(0, 1), keys_ + in_.between(0, 3)}};
    const int64_t run = in_.any_of({1, 7, 150});
    const int64_t period = in_.between(1, 5);
    const float spread = in_.any_of({0.0F, 1.0F});
    mask_.fill([&](const Index& at) {
      return (at.i / run + at.token / 3 + at.head) % period == 1 ? -INFINITY
                                                                 : spread * in_.normal();
    });
  }

  void make_indices() {
    if (in_.one_in(3)) call_.key_lengths = indices(batches_, 0, keys_);
    if (in_.one_in(4)) {
      call_.query_positions = indices(batches_, -20, keys_ + 20);
      if (in_.one_in(2)) call_.key_positions = indices(batches_, -20, 20);
    }
    if (!is_ragged_) return;
    call_.query_starts = indices(batches_ + 1, 0, rows_.tokens, true);
    call_.max_queries = in_.mostly(in_.one_in(3) ? in_.between(0, rows_.tokens) : 0);
  }

  kva_indices indices(int64_t count, int64_t least, int64_t most, bool is_sorted = false) {
    std::vector<int64_t>& numbers = wide_.emplace_back(count + (in_.one_in(100) ? 1 : 0));
    for (int64_t& number : numbers) number = std::uniform_int_distribution(least, most)(in_.engine);
    if (is_sorted) std::ranges::sort(numbers);
    if (count > 0) numbers.back() = in_.mostly(numbers.back());
    if (in_.one_in(2)) return kva::indices(numbers.data(), std::ssize(numbers));
    return kva::indices(narrow_.emplace_back(numbers.begin(), numbers.end()).data(),
                        std::ssize(numbers));
  }

  [[nodiscard]] Answer answer() const {
    return {output_.values(), log_sum_exp_.values(), output_.tensor.size};
  }

  // A few random values may cancel, so errors are measured against the greatest in V. They grow
  // with the logits, as docs/accuracy.md says.
  void judge(const Answer& got, const Answer& wanted) const {
    const double value_peak = v_.tensor.format == 0 ? key_peak_ : greatest_magnitude(v_.values());
    const double logit_peak = std::abs(call_.scale) * key_peak_ * greatest_magnitude(q_.values()) *
                              std::sqrt(call_.q.size);
    const bool overflows = call_.output.format == KVA_FORMAT_F16 && value_peak > 6e4;
    if (overflows || !(std::max(key_peak_, value_peak) < 1e15 && logit_peak < 1e4)) return;
    const bool is_exact = call_.precision == KVA_PRECISION_EXACT;
    const double error = (is_exact ? 1e-5 : 0.02) + 1e-6 * (logit_peak + greatest_bias());
    const double rounding = call_.output.format == KVA_FORMAT_F32 ? 0 : 0x1p-7;
    const double least = call_.output.format == KVA_FORMAT_F16 ? 1e-7 : 1e-25;
    compare(got.output, wanted.output, (error + rounding) * value_peak + least, "output");
    compare(got.log_sum_exp, wanted.log_sum_exp, error, "log-sum-exp");
  }

  // ALiBi's, for the query that lies furthest from a key.
  [[nodiscard]] double greatest_bias() const {
    if (call_.alibi_max_bias <= 0) return 0;
    double distance = keys_ + rows_.tokens;
    for (const auto& numbers : wide_) {
      for (const int64_t number : numbers) distance += std::abs(static_cast<double>(number));
    }
    return distance;
  }

  void compare(std::span<const float> got, std::span<const float> wanted, double bound,
               const char* name) const {
    for (size_t i = 0; i < got.size(); ++i) {
      if (got[i] == wanted[i] || std::abs(double{got[i]} - wanted[i]) <= bound) continue;
      expect(false, fmt::format("{}: {} {} is {}, within {} of {}", plan_.kernel, name, i, got[i],
                                bound, wanted[i]));
    }
  }

  Input& in_;
  const kva::Context& context_;
  kva_attention call_ = kva::make<kva_attention>();
  kva_plan plan_ = kva::make<kva_plan>();
  Operand q_, k_, v_, output_, log_sum_exp_, mask_, sinks_, offsets_;
  std::list<std::vector<int64_t>> wide_;
  std::list<std::vector<int32_t>> narrow_;
  kva::Shape rows_;
  int64_t batches_ = 0, keys_ = 0;
  bool is_ragged_ = false;
  double key_peak_ = 0;
};

}  // namespace

void attention(Input& input) { Trial(input).run(); }

}  // namespace kvattn::fuzz
