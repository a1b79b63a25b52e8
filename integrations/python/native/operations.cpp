// Operations on arrays that the caller owns.
#include "module.h"
#include "query.h"

namespace kvattn::python {
namespace {

// `layout` holds the optional index arrays, and then max_queries.
void read_layout(Call& call, kva_attention& attention, const nb::tuple& layout) {
  attention.key_lengths = call.optional_indices("key_lengths", layout[0]);
  attention.query_positions = call.optional_indices("query_positions", layout[1]);
  attention.key_positions = call.optional_indices("key_positions", layout[2]);
  attention.block_table = call.optional_indices("block_table", layout[3]);
  attention.query_starts = call.optional_indices("query_starts", layout[4]);
  attention.key_rows = call.optional_indices("key_rows", layout[5]);
  attention.max_queries = integer("max_queries", layout[6]);
}

void attend(const nb::tuple& query, nb::handle key, nb::handle value, const nb::tuple& layout) {
  Call call;
  kva_attention attention = read_query(call, query, !layout[4].is_none());
  attention.k = call.stored("key", key);
  attention.v = call.stored("value", value);
  read_layout(call, attention, layout);
  for (kva_tensor* shared : {&attention.k, &attention.v}) {
    if (shared->batches == 1 && attention.block_table.type == 0 && attention.key_rows.type == 0)
      shared->batches = attention.q.batches;
  }
  call.run([&](const auto& context, auto* launch) { context.attend(attention, launch); });
}

void encode(nb::handle values, nb::handle blocks) {
  Call call;
  const kva_tensor from = call.input("values", values);
  const kva_tensor to = call.stored("out", blocks, Access::write);
  call.require_finite();
  call.run([&](const auto& context, auto* launch) { context.encode(from, to, launch); });
}

void decode(nb::handle blocks, nb::handle values, bool require_finite) {
  Call call;
  if (require_finite) call.require_finite();
  const kva_tensor from = call.stored("quantized", blocks);
  const kva_tensor to = call.output("out", values);
  call.run([&](const auto& context, auto* launch) { context.decode(from, to, launch); });
}

void rotate(nb::handle values, nb::handle rotated, bool inverse, bool require_finite) {
  Call call;
  if (require_finite) call.require_finite();
  const kva_tensor from = call.input("query", values);
  const kva_tensor to = call.output("out", rotated);
  call.run([&](const auto& context, auto* launch) {
    context.rotate(inverse ? KVA_ROTATE_TURBO_INVERSE : KVA_ROTATE_TURBO, from, to, launch);
  });
}

void merge(const nb::tuple& outputs, const nb::tuple& lses, nb::handle sinks, nb::handle output,
           nb::handle lse) {
  Call call;
  std::vector<kva_tensor> parts;
  std::vector<kva_tensor> weights;
  for (size_t i = 0; i < outputs.size(); ++i) {
    parts.push_back(call.input("an entry of outputs", outputs[i]));
    weights.push_back(call.input("an entry of lses", lses[i]));
  }
  const kva_partials partials{.struct_size = sizeof(kva_partials),
                              .count = std::ssize(parts),
                              .outputs = parts.data(),
                              .log_sum_exps = weights.data(),
                              .sinks = read_sinks(call, sinks),
                              .output = call.output("out", output),
                              .log_sum_exp = call.optional_output("lse", lse)};
  call.run([&](const auto& context, auto* launch) { context.merge(partials, launch); });
}

}  // namespace

void add_operations(nb::module_& module) {
  module.def("attend", attend, any(), any(), any(), any());
  module.def("encode", encode, any(), any());
  module.def("decode", decode, any(), any(), any());
  module.def("rotate", rotate, any(), any(), any(), nb::arg() = false);
  module.def("merge", merge, any(), any(), any(), any(), any());
}

}  // namespace kvattn::python
