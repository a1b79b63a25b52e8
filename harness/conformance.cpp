#include "harness/conformance.h"

#include <random>

namespace kvattn::harness {
namespace {

using Cases = std::vector<Case>;

constexpr int64_t kMaxGpuHeadSize = 576;

// Adds a case on each kernel path: one query, a few and many; with keys in one split and in more.
void on_every_path(Cases& cases, Case spec) {
  constexpr std::array<std::array<int, 2>, 4> kPaths{{{1, 1100}, {1, 200}, {5, 600}, {19, 300}}};
  for (const auto& [queries, keys] : kPaths) {
    spec.queries = queries;
    spec.keys = keys;
    spec.seed = cases.size();
    cases.push_back(spec);
  }
}

// The same for one format of each kind: floats, bytes, and narrow codes with a minimum.
void in_every_kind(Cases& cases, Case spec) {
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q8_0, KVA_FORMAT_Q4_1}) {
    const int64_t block = kva::describe(format).block_values;
    if (spec.key_size % block != 0 || spec.value_size % block != 0) continue;
    spec.k_format = spec.v_format = format;
    on_every_path(cases, spec);
  }
}

Cases format_pairs() {
  Cases cases;
  for (const kva_format k : kva::formats()) {
    for (const kva_format v : kva::formats()) {
      const auto seed = static_cast<uint32_t>(cases.size());
      cases.push_back({.keys = 600, .k_format = k, .v_format = v, .seed = seed});
      cases.push_back({.queries = 9,
                       .keys = 150,
                       .k_format = k,
                       .v_format = v,
                       .mask = Mask::causal,
                       .seed = seed});
    }
  }
  return cases;
}

Cases hard_data() {
  Cases cases;
  for (const Data data :
       {Data::shifted_values, Data::tiny_queries, Data::outlier_channels, Data::loud_values}) {
    for (const kva_format format : kva::formats()) {
      // A turbo block's scale is its length, and 1e4 * sqrt(128) is beyond f16.
      if (data == Data::tiny_queries && kva::describe(format).rotation_values != 0) continue;
      on_every_path(
          cases,
          {.heads = 2, .k_format = format, .v_format = format, .data = data, .mask = Mask::causal});
    }
  }
  return cases;
}

// With a larger bias, rounding the logits to f32 would itself take up the bound of `exact`.
Cases rotary_bias() {
  Cases cases;
  for (const kva_format format : kva::formats()) {
    for (const int queries : {1, 19}) {
      cases.push_back({.queries = queries,
                       .keys = 2048,
                       .k_format = format,
                       .v_format = format,
                       .data = Data::rotary_bias,
                       .key_bias = 150,
                       .window = KVA_WINDOW_CAUSAL,
                       .seed = static_cast<uint32_t>(cases.size())});
    }
  }
  return cases;
}

Cases head_sizes() {
  Cases cases;
  for (const int size : {17, 32, 40, 64, 72, 80, 88, 96, 160, 256, 512, 1024}) {
    in_every_kind(cases, {.heads = 2, .key_size = size, .value_size = size});
  }
  in_every_kind(cases, {.key_size = 192, .value_size = 128});
  in_every_kind(cases, {.key_size = 64, .value_size = 256});
  in_every_kind(cases, {.key_size = 576, .value_size = 512, .v_inside_k = true});
  return cases;
}

Cases group_sizes() {
  Cases cases;
  for (const int64_t group : {1, 2, 3, 5, 6, 7, 12}) {
    in_every_kind(cases, {.heads = 2 * group,
                          .kv_heads = 2,
                          .key_size = 32,
                          .value_size = 64,
                          .mask = Mask::causal});
  }
  // More rows than one work item holds.
  cases.push_back({.heads = 40, .queries = 8, .keys = 600, .key_size = 32, .value_size = 32});
  cases.push_back(
      {.queries = 300, .keys = 300, .key_size = 32, .value_size = 32, .mask = Mask::causal});
  // An encoder: f32 in place, and no mask.
  for (const int64_t kv_heads : {4, 2}) {
    cases.push_back({.kv_heads = kv_heads,
                     .queries = 130,
                     .keys = 130,
                     .key_size = 32,
                     .value_size = 32,
                     .k_format = KVA_FORMAT_F32,
                     .v_format = KVA_FORMAT_F32});
  }
  return cases;
}

Cases lengths() {
  Cases cases;
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q8_0, KVA_FORMAT_TURBO3}) {
    for (const int keys : {0, 1, 2, 31, 33, 127, 129, 257, 513}) {
      for (const int queries : {0, 1, 3, 9}) {
        cases.push_back({.queries = queries, .keys = keys, .k_format = format, .v_format = format});
      }
    }
  }
  return cases;
}

Cases masks() {
  Cases cases;
  const auto add = [&](Case spec) {
    spec.key_size = spec.value_size = 64;
    in_every_kind(cases, spec);
  };
  add({.mask = Mask::interleaved});
  add({.batches = 2, .kv_heads = 2, .mask = Mask::ragged, .mask_heads = 2});
  add({.mask = Mask::ragged, .mask_format = KVA_FORMAT_F32, .window = KVA_WINDOW_CAUSAL});
  add({.mask = Mask::ragged, .mask_format = KVA_FORMAT_BF16});
  add({.window = KVA_WINDOW_CAUSAL});
  add({.window = KVA_WINDOW_SLIDING, .window_left = 127});
  add({.window = KVA_WINDOW_SLIDING, .window_left = 3, .window_right = KVA_UNLIMITED});
  add({.batches = 3, .window = KVA_WINDOW_CAUSAL, .key_lengths = true});
  add({.batches = 3,
       .window = KVA_WINDOW_SLIDING,
       .window_left = 70,
       .window_right = 9,
       .positions = true});
  return cases;
}

Cases logit_options() {
  Cases cases;
  const auto add = [&](Case spec) {
    spec.key_size = spec.value_size = 32;
    in_every_kind(cases, spec);
  };
  add({.mask = Mask::causal, .softcap = 2});
  add({.mask = Mask::causal, .softcap = 50, .alibi_max_bias = 8});
  add({.heads = 12, .kv_heads = 12, .mask = Mask::causal, .alibi_max_bias = 8});
  add({.heads = 48, .kv_heads = 2, .window = KVA_WINDOW_CAUSAL, .alibi_max_bias = 8});
  add({.mask = Mask::ragged, .sinks = true});
  add({.softcap = 5, .sinks = true, .logit_offsets = true});
  add({.q_format = KVA_FORMAT_F16});
  add({.q_format = KVA_FORMAT_BF16});
  return cases;
}

Cases random_cases() {
  Cases cases;
  for (uint32_t seed = 0; seed < 200; ++seed) cases.push_back(random_case(seed));
  return cases;
}

}  // namespace

std::vector<Family> conformance_families() {
  return {{"format_pairs", format_pairs()},
          {"hard_data", hard_data()},
          {"head_sizes", head_sizes()},
          {"group_sizes", group_sizes()},
          {"lengths", lengths()},
          {"masks", masks()},
          {"logit_options", logit_options()},
          {"random", random_cases()},
          {"rotary_bias", rotary_bias()}};
}

Case random_case(uint32_t seed) {
  std::mt19937 engine(seed);
  const auto from = [&](int32_t least, int32_t most) {
    return least + static_cast<int32_t>(engine() % (most - least + 1));
  };
  const auto one_in = [&](int count) { return from(1, count) == 1; };
  const auto size_for = [&](kva_format format) {
    const auto block = static_cast<int32_t>(kva::describe(format).block_values);
    return block * int64_t{from((15 + block) / block, 256 / block)};
  };
  Case spec{.batches = from(1, 2), .kv_heads = from(1, 3), .seed = seed};
  spec.heads = spec.kv_heads * from(1, 5);
  spec.queries = one_in(2) ? from(1, 8) : from(9, 40);
  spec.keys = from(1, spec.queries > 8 ? 300 : 1200);
  spec.k_format = from(1, kva_format_count());
  spec.v_format = from(1, kva_format_count());
  spec.q_format = from(KVA_FORMAT_F32, KVA_FORMAT_BF16);
  spec.key_size = size_for(spec.k_format);
  spec.value_size = size_for(spec.v_format);
  spec.layout = from(KVA_TOKEN_MAJOR, KVA_HEAD_MAJOR);
  spec.gap = one_in(2) ? from(1, 70) : 0;
  spec.mask = static_cast<Mask>(from(0, 3));
  spec.mask_format = from(KVA_FORMAT_F32, KVA_FORMAT_BF16);
  spec.mask_heads = one_in(3) ? spec.heads : 1;
  spec.window = from(KVA_WINDOW_ALL, KVA_WINDOW_SLIDING);
  if (spec.window == KVA_WINDOW_SLIDING) {
    spec.window_left = from(0, 300);
    spec.window_right = from(0, 20);
  }
  spec.softcap = one_in(4) ? static_cast<float>(from(1, 50)) : 0;
  spec.alibi_max_bias = one_in(4) ? 8 : 0;
  spec.sinks = one_in(3);
  spec.logit_offsets = one_in(4);
  spec.key_lengths = one_in(3);
  spec.positions = one_in(4);
  return spec;
}

std::vector<Verdict> judge(const Case& spec, std::span<const kva::Context> contexts,
                           const std::vector<kva_precision>& precisions) {
  const Operands operands(spec);
  const Answer expected = solve(reference(), operands.attention);
  std::vector<Verdict> verdicts;
  for (size_t index = 0; index < contexts.size(); ++index) {
    const kva::Context& context = contexts[index];
    if (context.info().memory != KVA_MEMORY_HOST && spec.key_size > kMaxGpuHeadSize) continue;
    DeviceCopies copies(context);
    kva_attention attention = copies.of(operands.attention);
    for (const kva_precision precision : precisions) {
      attention.precision = precision;
      const Errors errors = compare(solve(context, attention), expected);
      verdicts.push_back({index, context.plan(attention).kernel, precision, errors,
                          errors.share_of(error_bound(attention, spec.data))});
    }
  }
  return verdicts;
}

}  // namespace kvattn::harness
