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

}  // namespace
}  // namespace kvattn::testing
