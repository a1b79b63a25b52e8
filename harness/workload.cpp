#include "harness/workload.h"

#include <algorithm>
#include <cstring>
#include <random>

namespace kvattn::harness {
namespace {

constexpr int64_t kWalkBytes = int64_t{256} << 20;
constexpr int64_t kMostCopies = 4096;

// Drawing rows from a pool is far quicker than encoding millions of them.
void fill_from_pool(Array& cache, uint32_t seed) {
  constexpr int64_t kPoolRows = 4096;
  const kva_tensor tensor = cache.tensor();
  if (tensor.format == 0) return;
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  const Array pool(tensor.format, {.tokens = kPoolRows, .size = tensor.size});
  fill(pool.tensor(), [&](const Index& /*at*/) { return normal(engine); });
  const int64_t row_bytes = kva::row_bytes(tensor.format, tensor.size);
  for (size_t at = 0; at < cache.bytes().size(); at += row_bytes) {
    const auto token = static_cast<int64_t>(engine() % kPoolRows);
    std::memcpy(&cache.bytes()[at], row_of(pool.tensor(), {.token = token}), row_bytes);
  }
}

Case causal(int64_t heads, int64_t kv_heads, int64_t size, int64_t queries, int64_t keys) {
  return {.heads = heads,
          .kv_heads = kv_heads,
          .queries = queries,
          .keys = keys,
          .key_size = size,
          .value_size = size,
          .mask = Mask::causal};
}

Case latent(int64_t heads, int64_t queries, int64_t keys) {
  Case spec = causal(heads, 1, 576, queries, keys);
  spec.value_size = 512;
  spec.v_inside_k = true;
  return spec;
}

}  // namespace

const std::map<std::string, Case>& presets() {
  static const std::map<std::string, Case> all{
      {"llama-prefill", causal(32, 8, 128, 512, 8192)},
      {"llama-decode", causal(32, 8, 128, 1, 32768)},
      {"llama-verify", causal(32, 8, 128, 8, 32768)},
      {"small-prefill", causal(9, 3, 64, 512, 8192)},
      {"small-decode", causal(9, 3, 64, 1, 32768)},
      {"phi3-prefill", causal(32, 32, 96, 2048, 2048)},
      {"phi3-decode", causal(32, 32, 96, 1, 8192)},
      {"qwen-prefill", causal(24, 4, 256, 512, 4096)},
      {"qwen-decode", causal(24, 4, 256, 1, 32768)},
      {"mla-prefill", latent(16, 512, 4096)},
      {"mla-decode", latent(16, 1, 32768)},
      {"mla128-decode", latent(128, 1, 32768)},
      {"encoder",
       {.heads = 12,
        .kv_heads = 12,
        .queries = 512,
        .keys = 512,
        .key_size = 32,
        .value_size = 32}},
  };
  return all;
}

void set_formats(Case& spec, const std::string& pair) {
  const size_t slash = pair.find('/');
  spec.k_format = kva::format_named(pair.substr(0, slash));
  spec.v_format =
      slash == std::string::npos ? spec.k_format : kva::format_named(pair.substr(slash + 1));
  if (spec.k_format != spec.v_format) spec.v_inside_k = false;
}

Workload::Workload(const Case& spec)
    : spec_(spec),
      operands_(spec, Operands::Contents::zero_cache),
      cache_bytes_(std::ssize(operands_.k.bytes()) + std::ssize(operands_.v.bytes())),
      calls_{operands_.attention} {
  fill_from_pool(operands_.k, 1);
  fill_from_pool(operands_.v, 2);
  while (is_streaming() && std::ssize(calls_) * cache_bytes_ < kWalkBytes &&
         std::ssize(calls_) < kMostCopies) {
    kva_attention& call = calls_.emplace_back(operands_.attention);
    call.k.data = copies_.emplace_back(operands_.k).tensor().data;
    call.v.data = spec.v_inside_k ? call.k.data : copies_.emplace_back(operands_.v).tensor().data;
  }
}

double Workload::operations() const {
  const bool is_causal = spec_.mask == Mask::causal || spec_.window != KVA_WINDOW_ALL;
  const int64_t reach =
      spec_.window == KVA_WINDOW_SLIDING ? spec_.window_left + 1 : spec_.mask_reach;
  double visible = 0;
  for (int64_t later = 0; later < spec_.queries; ++later)
    visible += static_cast<double>(is_causal ? std::clamp<int64_t>(spec_.keys - later, 0, reach)
                                             : spec_.keys);
  return 2 * visible *
         static_cast<double>(spec_.batches * spec_.heads * (spec_.key_size + spec_.value_size));
}

double Workload::sampled_error(const kva_tensor& output) const {
  // The last queries of the first group of heads: the reference would take minutes over all.
  const int64_t heads = spec_.heads / spec_.kv_heads;
  const int64_t queries = std::clamp<int64_t>(8 / heads, 1, spec_.queries);
  const auto sample_of = [&](const kva_tensor& rows, int64_t head_count) {
    kva_tensor sample = token_range(rows, spec_.queries - queries, queries);
    sample.batches = 1;
    sample.heads = head_count;
    return sample;
  };
  kva_attention sample = operands_.attention;
  sample.q = sample_of(sample.q, heads);
  if (spec_.mask != Mask::none) sample.mask = sample_of(sample.mask, 1);
  sample.key_rows.count /= spec_.batches;
  sample.k.batches = sample.k.heads = sample.v.batches = sample.v.heads = 1;
  Answer expected = solve(reference(), sample);
  expected.log_sum_exp.clear();
  return compare({.output = values_of(sample_of(output, heads))}, expected).mean;
}

}  // namespace kvattn::harness
