// A made-up attention problem: its description, and the operands that follow from it.
#pragma once

#include "harness/on_device.h"

namespace kvattn::harness {

enum class Data {
  normal,            // unit normal
  away_from_zero,    // K and V have no magnitude below 1/64
  shifted_values,    // V has mean 5
  tiny_queries,      // Q about 1e-6 and K about 1e4, with a scale to match
  outlier_channels,  // three channels of K offset by 60, and the same ones of Q times 8
  loud_values,       // some rows of V times 1,000
  rotary_bias,       // three channel pairs of K have key_bias, and of Q a tenth; positions turn it
};

enum class Mask {
  none,
  causal,       // the last query is at the last key; with ALiBi, entries are distances
  ragged,       // uniform in [-1, 1], with patches of 0 and of -infinity
  interleaved,  // four sequences take turns, cell by cell
};

// Whether keys are found through a row list, and in which order that has the cache's tokens.
enum class Rows { dense, consecutive, scattered };

struct Case {
  int64_t batches = 1, heads = 4, kv_heads = 1, queries = 1, keys = 1;
  int64_t key_size = 128, value_size = 128;
  kva_format k_format = KVA_FORMAT_F16, v_format = KVA_FORMAT_F16, q_format = KVA_FORMAT_F32;
  bool v_inside_k = false;
  kva_layout layout = KVA_TOKEN_MAJOR;
  int64_t gap = 0;  // bytes after each row of every operand

  Data data = Data::normal;
  float key_bias = 0;
  Mask mask = Mask::none;
  kva_format mask_format = KVA_FORMAT_F16;
  int64_t mask_heads = 1;
  int64_t mask_reach = INT64_MAX;  // the most keys that a causal mask shows a query
  kva_window window = KVA_WINDOW_ALL;
  int64_t window_left = 0, window_right = 0;
  float softcap = 0, alibi_max_bias = 0;
  bool sinks = false, logit_offsets = false, key_lengths = false, positions = false;
  Rows rows = Rows::dense;
  uint32_t seed = 0;
};

// Whether it has fewer than 8 bits for a value.
bool is_narrow(kva_format format);
// Such as "q8_0/q4_0", or "f16" if both are the same.
std::string pair_name(kva_format k_format, kva_format v_format);
std::string describe(const Case& spec);

struct Answer {
  std::vector<float> output, log_sum_exp;  // [batch][head][query]...
  int64_t size = 0;                        // of an output row
};

// Runs a call with f32 outputs of its own in place of those that it names.
Answer solve(const kva::Context& context, kva_attention attention,
             const kva_launch* launch = nullptr);

class Operands {
 public:
  enum class Contents { generated, zero_cache };
  explicit Operands(const Case& spec, Contents contents = Contents::generated);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

  Array q, k, v, output, mask, sinks, logit_offsets;
  std::vector<int32_t> key_lengths, key_rows;
  std::vector<int64_t> query_positions, key_positions;
  kva_attention attention{};  // over the members above
};

}  // namespace kvattn::harness
