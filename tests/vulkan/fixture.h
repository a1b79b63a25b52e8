#pragma once

#include "../runner.h"
#include "../support.h"
#include "shim.h"

namespace kvattn::testing {

inline kva_context_options vulkan_options(const char* variant = nullptr) {
  return options_for({.backend = KVA_BACKEND_VULKAN, .variant = variant}, 1);
}

// One shape for each engine, since a pipeline takes about a second to build.
inline constexpr Case kPrefill{.queries = 19,
                               .keys = 300,
                               .key_size = 32,
                               .value_size = 32,
                               .k_format = KVA_FORMAT_Q8_0,
                               .window = KVA_WINDOW_CAUSAL};
inline constexpr Case kDecode{.keys = 900, .key_size = 32, .value_size = 32};

inline void expect_right(const Answer& answer, const kva_attention& attention) {
  EXPECT_LE(
      compare(answer, solve(reference(), attention)).share_of(error_bound(attention, Data::normal)),
      1);
}

inline void expect_right(const kva::Context& context, const Case& spec) {
  const Operands operands(spec);
  expect_right(solve(context, operands.attention), operands.attention);
  note_judged(context, context.plan(DeviceCopies(context).of(operands.attention)).kernel);
}

}  // namespace kvattn::testing
