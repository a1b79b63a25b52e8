// What attention over arrays and attention over a cache have in common.
#pragma once

#include "call.h"

namespace kvattn::python {

// `fields` is (query, out, lse, mask, is_causal, scale, window, softcap, alibi_max_bias, sinks,
// precision).
kva_attention read_query(Call& call, const nb::tuple& fields, bool is_ragged);

// One value for each head, given along the last axis.
kva_tensor read_sinks(Call& call, nb::handle sinks);

}  // namespace kvattn::python
