// The documented limits: what lies on one works, and what lies past it is refused.
#include "harness/conformance.h"
#include "support.h"

namespace kvattn::testing {
namespace {

void expect_every_instruction_set_answers(const Case& spec) {
  const std::vector<Verdict> verdicts = judge(spec, available_contexts(2, KVA_BACKEND_CPU));
  ASSERT_FALSE(verdicts.empty());
  for (const Verdict& verdict : verdicts)
    EXPECT_LE(verdict.share_of_bound, 1) << verdict.kernel << ": " << describe(spec);
}

TEST(Limits, AMillionKeysAreWithinBoundInTheUsualWorkspace) {
  for (const int64_t queries : {1, 17}) {
    const kva_format format = queries == 1 ? KVA_FORMAT_Q8_0 : KVA_FORMAT_Q4_0;
    const Case spec{.heads = 1,
                    .queries = queries,
                    .keys = 1 << 20,
                    .key_size = 32,
                    .value_size = 32,
                    .k_format = format,
                    .v_format = format,
                    .v_inside_k = true,
                    .window = KVA_WINDOW_CAUSAL};
    expect_every_instruction_set_answers(spec);

    Operands operands(spec, Operands::Contents::zero_cache);
    const kva::Context context;
    context.attend(operands.attention);
    operands.attention.k.tokens = operands.attention.v.tokens = 512;
    EXPECT_EQ(context.info().workspace_bytes, context.plan(operands.attention).workspace_bytes);
  }
}

TEST(Limits, HeadsMayBeManyOrLarge) {
  expect_every_instruction_set_answers(
      {.heads = 4096, .kv_heads = 2, .queries = 2, .keys = 9, .key_size = 32, .value_size = 32});
  expect_every_instruction_set_answers(
      {.queries = 9, .keys = 9, .key_size = 1024, .value_size = 1024});
}

TEST(Limits, WhatLiesPastThemIsRefusedBeforeAnyWork) {
  const kva::Context context;
  const auto plan = [&](const kva::Shape& shape) {
    const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F16, shape);
    static_cast<void>(context.plan(kva::attention(rows, rows, rows, rows)));
  };
  expect_refusal([&] { plan({.size = 1025}); }, "the limit is 1024", KVA_UNSUPPORTED);
  plan({.tokens = int64_t{1} << 29});
  expect_refusal([&] { plan({.tokens = int64_t{1} << 30}); }, "the number of scores overflows");
  context.set_threads(1024);
  expect_refusal([&] { context.set_threads(1025); }, "from 1 to 1024");
  expect_refusal(
      [&] {
        const kva::Cache cache(context, {sizeof(kva_cache_options), (1 << 20) + 1});
      },
      "from 1 to 1048576 sequences");
  expect_refusal(
      [&] {
        kva::Cache(context).add_layer({sizeof(kva_cache_layer), 65537});
      },
      "from 1 to 65536");
}

}  // namespace
}  // namespace kvattn::testing
