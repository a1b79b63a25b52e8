// Few machines have 64 cores to time, so these check the plan that such a machine would follow.
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(ManyCores, kCpu);

constexpr int kThreads = 64;

// One query and one KV head.
kva_attention lone_query(int64_t heads, int64_t keys) {
  const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F32, {1, heads, 1, 128});
  const kva_tensor cache = kva::tensor(nullptr, KVA_FORMAT_Q8_0, {1, 1, keys, 128});
  return kva::attention(rows, cache, cache, rows);
}

// The share of the threads' time that is spent working. Items are equal but for the last split's,
// and a run of keys is a power of two.
double efficiency(const kva_plan& plan, int64_t keys) {
  int64_t run = 1;
  while (run * plan.key_splits < keys) run *= 2;
  const int64_t rounds = (plan.work_items + kThreads - 1) / kThreads;
  const int64_t blocks = plan.work_items / plan.key_splits;
  return static_cast<double>(blocks * keys) / static_cast<double>(rounds * kThreads * run);
}

TEST_P(ManyCores, OneQueryOnOneKvHeadKeepsThemAllBusy) {
  context().set_threads(kThreads);
  for (const int64_t heads : {1, 8, 128}) {
    for (const int64_t keys : {8192, 32768, 1 << 20})
      EXPECT_EQ(efficiency(context().plan(lone_query(heads, keys)), keys), 1)
          << heads << ", " << keys;
    for (int64_t keys = 32769; keys < 1 << 24; keys += keys / 7)
      EXPECT_GE(efficiency(context().plan(lone_query(heads, keys)), keys), 0.8)
          << heads << ", " << keys;
  }
}

TEST_P(ManyCores, AShortContextSharesOutItsHeads) {
  context().set_threads(kThreads);
  EXPECT_GE(context().plan(lone_query(32, 1024)).work_items, kThreads);
}

TEST_P(ManyCores, AWindowIsSharedOutHoweverLongTheCache) {
  context().set_threads(kThreads);
  kva_attention attention = lone_query(1, 1 << 24);
  attention.window = KVA_WINDOW_SLIDING;
  attention.window_left = (1 << 16) - 1;
  const kva_plan plan = context().plan(attention);
  EXPECT_GE(plan.work_items, kThreads);
  EXPECT_LE(plan.work_items, 2 * kThreads);  // so they cover just the window
}

TEST_P(ManyCores, TheyGiveTheBitsOfOne) {
  const kva::Context many(options(kThreads));
  const kva::Context one(options(1));
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q4_0}) {
    Case spec{.heads = 9, .key_size = 32, .value_size = 32, .k_format = format, .v_format = format};
    for (const int64_t keys : {700, 33000, 140001}) {
      spec.keys = keys;
      spec.mask = keys == 33000 ? Mask::ragged : Mask::none;
      Operands operands(spec);
      for (const int64_t reach : {keys, keys / 3}) {
        operands.attention.window = KVA_WINDOW_SLIDING;
        operands.attention.window_left = reach;
        EXPECT_GT(many.plan(operands.attention).work_items,
                  one.plan(operands.attention).work_items);
        EXPECT_TRUE(same_bits(solve(many, operands.attention), solve(one, operands.attention)))
            << describe(spec);
      }
      expect_within_bound(operands.attention);
    }
  }
}

// Leaves grow once there are more than the tree's depth allows.
TEST_P(ManyCores, MillionsOfKeysFitTheSameWorkspace) {
  Operands operands({.heads = 1, .key_size = 32, .value_size = 32});
  const int64_t workspace = context().plan(operands.attention).workspace_bytes;
  const Answer expected = solve(reference(), operands.attention);
  for (const int64_t keys : {(1 << 21) - 1, (1 << 21) + 1}) {
    for (kva_tensor* cache : {&operands.attention.k, &operands.attention.v}) {
      cache->tokens = keys;
      cache->token_stride = 0;
    }
    EXPECT_EQ(context().plan(operands.attention).workspace_bytes, workspace);
    const Answer answer = solve(context(), operands.attention);
    EXPECT_LT(compare(answer, {expected.output, {}, expected.size}).mean, 1e-10);
    EXPECT_NEAR(answer.log_sum_exp[0], expected.log_sum_exp[0] + std::log(keys), 1e-4);
  }
}

}  // namespace
}  // namespace kvattn::testing
