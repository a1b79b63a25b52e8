#include "harness/case.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace kvattn::harness {
namespace {

constexpr size_t kPoolValues = 1 << 16;

class Source {
 public:
  explicit Source(const Case& spec) : spec_(spec), engine_(spec.seed) {}

  // Picked from a pool, since computing each one would take longer than attending to it.
  float normal() {
    static const std::vector<float> pool = [] {
      std::mt19937 engine;
      std::normal_distribution<float> distribution;
      std::vector<float> values(kPoolValues);
      for (float& value : values) value = distribution(engine);
      return values;
    }();
    return pool[engine_() % kPoolValues];
  }
  int64_t up_to(int64_t most) { return std::uniform_int_distribution<int64_t>(0, most)(engine_); }

  float query(const Index& at) {
    if (spec_.data == Data::tiny_queries) return normal() * 1e-6F;
    if (spec_.data == Data::rotary_bias) {
      // A row attends to the keys near its position, so the rows are spread over all of them.
      const int64_t row = at.token * spec_.heads + at.head;
      return normal() + rotary_bias(at.i, row * spec_.keys / (spec_.queries * spec_.heads)) / 10;
    }
    return normal() * (is_outlier(at) ? 8.0F : 1.0F);
  }

  float key(const Index& at) {
    if (spec_.data == Data::tiny_queries) return normal() * 1e4F;
    if (spec_.data == Data::rotary_bias) return normal() + rotary_bias(at.i, at.token);
    if (spec_.data == Data::away_from_zero) return away_from_zero();
    return normal() + (is_outlier(at) ? 60.0F : 0.0F);
  }

  float value(const Index& at) {
    if (spec_.data == Data::shifted_values) return normal() + 5;
    if (spec_.data == Data::away_from_zero) return away_from_zero();
    return normal() * (spec_.data == Data::loud_values && at.token % 37 == 20 ? 1000.0F : 1.0F);
  }

  float mask(const Index& at) {
    const int64_t behind = at.token + spec_.keys - spec_.queries - at.i;
    if (spec_.mask == Mask::interleaved) return behind % 4 == 0 ? 0 : -INFINITY;
    if (spec_.mask == Mask::causal) {
      if (behind < 0 || behind >= spec_.mask_reach) return -INFINITY;
      return spec_.alibi_max_bias > 0 ? static_cast<float>(-behind) : 0;
    }
    const int64_t patch = (at.token / 11 + at.i / 150 + at.head + at.batch + spec_.seed) % 4;
    if (patch == 0) return 0;
    if (patch == 1 || up_to(7) == 0) return -INFINITY;
    return std::uniform_real_distribution<float>(-1, 1)(engine_);
  }

 private:
  float away_from_zero() {
    const float value = normal();
    return value + std::copysign(0x1p-6F, value);
  }

  [[nodiscard]] bool is_outlier(const Index& at) const {
    return spec_.data == Data::outlier_channels && (at.i == 5 || at.i == 46 || at.i == 99);
  }

  // Channel i pairs with i + 64, and the base is 10,000. These pairs turn by 1e-3, 4e-4 and 2e-4
  // radians a token.
  [[nodiscard]] float rotary_bias(int64_t channel, int64_t position) const {
    const auto pair = static_cast<double>(channel % 64);
    if (pair != 48 && pair != 54 && pair != 60) return 0;
    const double angle = pair + static_cast<double>(position) * std::pow(1e4, -pair / 64);
    return spec_.key_bias * static_cast<float>(channel < 64 ? std::cos(angle) : std::sin(angle));
  }

  const Case& spec_;
  std::mt19937 engine_;
};

}  // namespace

std::string pair_name(kva_format k_format, kva_format v_format) {
  const std::string name = kva::describe(k_format).name;
  return k_format == v_format ? name : name + "/" + kva::describe(v_format).name;
}

std::string describe(const Case& spec) {
  return fmt::format("{}, {} x {} keys, {}/{} heads of {}/{}, batch {}, seed {}",
                     pair_name(spec.k_format, spec.v_format), spec.queries, spec.keys, spec.heads,
                     spec.kv_heads, spec.key_size, spec.value_size, spec.batches, spec.seed);
}

bool is_narrow(kva_format format) {
  const kva_format_info info = kva::describe(format);
  return info.block_bytes < info.block_values;
}

Answer solve(const kva::Context& context, kva_attention attention, const kva_launch* launch) {
  const kva_tensor& q = attention.q;
  const auto rows = static_cast<size_t>(q.batches * q.heads * q.tokens);
  // NaN, so that whatever is left unwritten shows.
  Answer answer{std::vector<float>(rows * attention.v.size, NAN), std::vector<float>(rows, NAN),
                attention.v.size};
  const auto tensor = [&](const std::vector<float>& values, int64_t size) {
    return kva::tensor(values.data(), KVA_FORMAT_F32, {q.batches, q.heads, q.tokens, size},
                       KVA_HEAD_MAJOR);
  };
  attention.output = tensor(answer.output, answer.size);
  attention.log_sum_exp = tensor(answer.log_sum_exp, 1);
  attend(context, attention, launch);
  // The CPU may round Q more coarsely when no log-sum-exp is wanted, so that output is judged.
  if (context.info().backend == KVA_BACKEND_CPU && is_narrow(attention.k.format)) {
    std::ranges::fill(answer.output, NAN);
    attention.log_sum_exp = {};
    attend(context, attention, launch);
  }
  return answer;
}

Operands::Operands(const Case& spec, Contents contents) {
  Source source(spec);
  const auto make = [&](kva_format format, const kva::Shape& shape, const Generator& generate) {
    Array array(format, shape, spec.layout, spec.gap);
    if (generate) fill(array.tensor(), generate);
    return array;
  };
  Generator keys;
  Generator values;
  if (contents == Contents::generated) {
    keys = [&](const Index& at) { return source.key(at); };
    values = [&](const Index& at) { return source.value(at); };
  }
  q = make(spec.q_format, {spec.batches, spec.heads, spec.queries, spec.key_size},
           std::bind_front(&Source::query, &source));
  k = make(spec.k_format, {spec.batches, spec.kv_heads, spec.keys, spec.key_size}, keys);
  if (!spec.v_inside_k) {
    v = make(spec.v_format, {spec.batches, spec.kv_heads, spec.keys, spec.value_size}, values);
  }
  output = make(KVA_FORMAT_F32, {spec.batches, spec.heads, spec.queries, spec.value_size}, nullptr);
  if (spec.mask != Mask::none) {
    mask = make(spec.mask_format, {spec.batches, spec.mask_heads, spec.queries, spec.keys},
                std::bind_front(&Source::mask, &source));
  }
  const auto logit = [&](const Index& /*at*/) { return 3 * source.normal(); };
  if (spec.sinks) sinks = make(KVA_FORMAT_F32, {.heads = spec.heads}, logit);
  if (spec.logit_offsets)
    logit_offsets = make(KVA_FORMAT_F32, {spec.batches, spec.heads, spec.queries}, logit);
  for (int64_t batch = 0; batch < spec.batches; ++batch) {
    key_lengths.push_back(static_cast<int32_t>(source.up_to(spec.keys)));
    key_positions.push_back(source.up_to(int64_t{1} << 40));
    query_positions.push_back(key_positions.back() + source.up_to(spec.keys + 200) - 100);
  }

  attention =
      kva::attention(q.tensor(), k.tensor(), (spec.v_inside_k ? k : v).tensor(), output.tensor());
  attention.v.size = spec.value_size;
  attention.mask = mask.tensor();
  attention.sinks = sinks.tensor();
  attention.logit_offsets = logit_offsets.tensor();
  if (spec.key_lengths) attention.key_lengths = kva::indices(key_lengths.data(), spec.batches);
  if (spec.rows != Rows::dense) {
    key_rows.resize(spec.batches * spec.keys);
    for (auto list = key_rows.begin(); list != key_rows.end(); list += spec.keys) {
      std::iota(list, list + spec.keys, 0);
      if (spec.rows == Rows::scattered)
        std::shuffle(list, list + spec.keys, std::mt19937(spec.seed));
    }
    attention.key_rows = kva::indices(key_rows.data(), std::ssize(key_rows));
  }
  if (spec.positions) {
    attention.query_positions = kva::indices(query_positions.data(), spec.batches);
    attention.key_positions = kva::indices(key_positions.data(), spec.batches);
  }
  if (spec.data == Data::tiny_queries) attention.scale *= 100;
  attention.softcap = spec.softcap;
  attention.alibi_max_bias = spec.alibi_max_bias;
  attention.window = spec.window;
  attention.window_left = spec.window_left;
  attention.window_right = spec.window_right;
}

}  // namespace kvattn::harness
