#include "query.h"

#include <nanobind/stl/string_view.h>

namespace kvattn::python {
namespace {

enum Field : uint8_t {
  kQuery,
  kOutput,
  kLogSumExp,
  kMask,
  kIsCausal,
  kScale,
  kWindow,
  kSoftcap,
  kAlibi,
  kSinks,
  kPrecision,
  kFieldCount
};

kva_precision read_precision(nb::handle given) {
  std::string_view name;
  if (!nb::try_cast(given, name)) wrong_type("precision", given, "'default' or 'exact'");
  if (name == "default") return KVA_PRECISION_DEFAULT;
  if (name == "exact") return KVA_PRECISION_EXACT;
  wrong_value("precision", "is '" + std::string(name) + "'; it must be 'default' or 'exact'");
}

void read_window(kva_attention& attention, bool is_causal, nb::handle window) {
  attention.window = is_causal ? KVA_WINDOW_CAUSAL : KVA_WINDOW_ALL;
  if (window.is_none()) return;
  const bool is_list = nb::isinstance<nb::tuple>(window) || nb::isinstance<nb::list>(window);
  if (!is_list || nb::len(window) != 2)
    wrong_type("window", window, "a pair (left, right) of integers or None");
  const auto extent = [](const nb::object& side) {
    return side.is_none() ? KVA_UNLIMITED : integer("a side of window", side);
  };
  attention.window = KVA_WINDOW_SLIDING;
  attention.window_left = extent(window[0]);
  attention.window_right = extent(window[1]);
  if (is_causal) attention.window_right = std::min<int64_t>(attention.window_right, 0);
}

// The library would repeat a mask over any multiple of its extents. PyTorch repeats only a 1.
void broadcast_mask(kva_tensor& mask, const kva_tensor& q, bool is_ragged) {
  const auto check = [](const char* axis, int64_t given, int64_t full) {
    if (given == 1 || given == full) return;
    wrong_value("attn_mask", "has " + std::to_string(given) + " " + axis +
                                 "; it must have 1 or the query's " + std::to_string(full));
  };
  check("heads", mask.heads, q.heads);
  if (!is_ragged) check("rows", mask.tokens, q.tokens);
  if (mask.tokens == 1) mask.tokens = q.tokens;
}

}  // namespace

kva_tensor read_sinks(Call& call, nb::handle sinks) {
  kva_tensor tensor = call.optional_input("sinks", sinks);
  if (tensor.heads == 1) {
    tensor.heads = std::exchange(tensor.size, 1);
    tensor.head_stride = kva::row_bytes(tensor.format, 1);
  }
  return tensor;
}

kva_attention read_query(Call& call, const nb::tuple& fields, bool is_ragged) {
  if (fields.size() != kFieldCount) wrong_value("the query's description", "has the wrong length");
  const auto field = [&](Field number) { return fields[static_cast<size_t>(number)]; };
  auto attention = kva::make<kva_attention>();
  attention.q = call.input("query", field(kQuery));
  attention.output = call.output("out", field(kOutput));
  attention.log_sum_exp = call.optional_output("lse", field(kLogSumExp));
  attention.mask = call.optional_input("attn_mask", field(kMask));
  if (attention.mask.format != 0) broadcast_mask(attention.mask, attention.q, is_ragged);
  attention.sinks = read_sinks(call, field(kSinks));
  attention.scale =
      field(kScale).is_none() ? kva_usual_scale(attention.q.size) : number("scale", field(kScale));
  attention.softcap = number("softcap", field(kSoftcap));
  attention.alibi_max_bias = number("alibi_max_bias", field(kAlibi));
  attention.precision = read_precision(field(kPrecision));
  read_window(attention, static_cast<bool>(nb::bool_(field(kIsCausal))), field(kWindow));
  return attention;
}

}  // namespace kvattn::python
