#include "allocations.h"
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Allocation, kCpu);

TEST_P(Allocation, StopsOncePreparedHoweverTheContextGrows) {
  for (const Case& spec : on_every_path({.kv_heads = 2,
                          .keys = 131072,
                          .key_size = 32,
                          .value_size = 32,
                          .window = KVA_WINDOW_CAUSAL})) {
    Operands operands(spec, Operands::Contents::zero_cache);
    const kva::Context fresh(options(2));
    kva_attention& attention = operands.attention;
    attention.k.tokens = attention.v.tokens = 512;
    const int64_t cold = allocations();
    fresh.prepare(attention);
    const int64_t warm = allocations();
    ASSERT_GT(warm, cold) << "the counter does not see the library's allocations";
    for (int64_t keys = 512; keys <= spec.keys; keys *= 2) {
      attention.k.tokens = attention.v.tokens = keys;
      fresh.attend(attention);
    }
    EXPECT_EQ(allocations(), warm) << describe(spec);
    EXPECT_EQ(fresh.info().workspace_bytes, fresh.plan(attention).workspace_bytes);
  }
}

TEST_P(Allocation, ARingRunsForEverInTheSameMemory) {
  const kva::Cache cache(context());
  cache.add_layer({sizeof(kva_cache_layer), 1, 32, 32, KVA_FORMAT_KV4, KVA_FORMAT_Q4_0, 200});
  const Array rows(KVA_FORMAT_F32, {.size = 32});
  const Array output(KVA_FORMAT_F32, {.size = 32});
  const kva_attention attention = kva::attention(rows.tensor(), {}, {}, output.tensor());
  const auto generate = [&](int tokens) {
    for (int i = 0; i < tokens; ++i) {
      cache.append(kva::in_layer(0), rows.tensor(), rows.tensor());
      cache.attend(kva::in_layer(0), attention);
    }
  };
  generate(1000);
  const int64_t warm = allocations();
  generate(3000);
  EXPECT_EQ(allocations(), warm);
}

}  // namespace
}  // namespace kvattn::testing
