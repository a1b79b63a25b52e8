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

TEST_P(ManyCores, EnoughWorkGivesEachSeveralItems) {
  struct Shape {
    int64_t heads, kv_heads, queries, keys;
  };
  for (const int threads : {64, 128}) {
    context().set_threads(threads);
    const auto items = [&](const Shape& shape, kva_format format) {
      const kva_tensor rows =
          kva::tensor(nullptr, KVA_FORMAT_F32, {1, shape.heads, shape.queries, 128});
      const kva_tensor cache = kva::tensor(nullptr, format, {1, shape.kv_heads, shape.keys, 128});
      return context().plan(kva::attention(rows, cache, cache, rows)).work_items;
    };
    for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q4_0}) {
      EXPECT_GE(items({32, 8, 1, 2048}, format), threads);
      for (const Shape& shape : {Shape{32, 8, 1, 32768},
                                 {32, 8, 8, 32768},
                                 {32, 8, 9, 131072},
                                 {32, 8, 64, 131072},
                                 {32, 8, 512, 8192},
                                 {9, 3, 1, 32768},
                                 {8, 1, 16, 131072},
                                 {128, 1, 1, 32768},
                                 {12, 12, 512, 512}}) {
        EXPECT_GE(items(shape, format), 2 * threads)
            << threads << " threads, " << shape.heads << " heads, " << shape.queries << " x "
            << shape.keys;
      }
    }
  }
}

TEST_P(ManyCores, AWindowIsSharedOutHoweverLongTheCache) {
  context().set_threads(kThreads);
  constexpr int64_t kWindow = 1 << 16;
  const auto items = [&](int64_t keys) {
    kva_attention attention = lone_query(1, keys);
    attention.window = KVA_WINDOW_SLIDING;
    attention.window_left = kWindow - 1;
    return context().plan(attention).work_items;
  };
  EXPECT_GE(items(1 << 24), kThreads);
  EXPECT_EQ(items(1 << 24), items(2 * kWindow));  // so they cover just the window
}

// The tasks run one after another here, so the first does all the work, and shows where it begins.
TEST_P(ManyCores, EachBeginsWithItsOwnRunOfItems) {
  constexpr int kFew = 4;
  constexpr int64_t kEach = 8;
  const Operands operands(
      {.batches = kFew * kEach, .heads = 1, .keys = 64, .key_size = 32, .value_size = 32});
  struct Watch {
    kva_tensor output;
    int32_t first_task;
    std::vector<int64_t> finished;
  } watch{operands.attention.output};
  kva_context_options with_loop = options(kFew);
  with_loop.parallel_for_user = &watch;
  with_loop.parallel_for = [](void* user, int32_t count, void (*task)(void*, int32_t),
                              void* argument) {
    for (int32_t i = 0; i < count; ++i)
      task(argument, (static_cast<Watch*>(user)->first_task + i) % count);
  };
  const kva::Context in_turn(with_loop);
  kva_launch launch{.struct_size = sizeof(kva_launch), .cancelled_user = &watch};
  launch.cancelled = [](void* user) {
    auto& [output, first_task, finished] = *static_cast<Watch*>(user);
    for (int64_t batch = 0; batch < output.batches; ++batch) {
      const bool is_written =
          !std::isnan(*reinterpret_cast<const float*>(row_of(output, {.batch = batch})));
      if (is_written && std::ranges::count(finished, batch) == 0) finished.push_back(batch);
    }
    return 0;
  };
  for (watch.first_task = 0; watch.first_task < kFew; ++watch.first_task) {
    fill_with(watch.output, NAN);
    watch.finished.clear();
    in_turn.attend(operands.attention, &launch);
    ASSERT_GE(std::ssize(watch.finished), kEach);
    for (int64_t i = 0; i < kEach; ++i) EXPECT_EQ(watch.finished[i], watch.first_task * kEach + i);
  }
}

// An item writes its heads all at once, and the poll sees the output between items.
TEST_P(ManyCores, ALongSequenceAmongShortOnesIsSharedOut) {
  Operands operands({.batches = 64,
                     .heads = 8,
                     .kv_heads = 8,
                     .keys = 256,
                     .key_size = 32,
                     .value_size = 32,
                     .key_lengths = true},
                    Operands::Contents::zero_cache);
  std::ranges::fill(operands.key_lengths, 1);
  operands.key_lengths[0] = 256;
  struct Watch {
    kva_tensor output;
    bool saw_a_part = false;
  } watch{operands.attention.output};
  kva_context_options in_turn = options(8);
  in_turn.parallel_for = [](void* /*user*/, int32_t count, void (*task)(void*, int32_t),
                            void* argument) {
    for (int32_t i = 0; i < count; ++i) task(argument, i);
  };
  kva_launch launch{.struct_size = sizeof(kva_launch), .cancelled_user = &watch};
  launch.cancelled = [](void* user) {
    auto& [output, saw_a_part] = *static_cast<Watch*>(user);
    const auto is_written = [all = output](int64_t head) {
      return !std::isnan(*reinterpret_cast<const float*>(row_of(all, {.head = head})));
    };
    saw_a_part = saw_a_part || is_written(0) != is_written(1);
    return 0;
  };
  fill_with(watch.output, NAN);
  kva::Context(in_turn).attend(operands.attention, &launch);
  EXPECT_TRUE(watch.saw_a_part);
}

TEST_P(ManyCores, AWorkspaceServesFewerQueries) {
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q8_0, KVA_FORMAT_Q4_0}) {
    for (const int64_t kv_heads : {1, 4, 16}) {
      int64_t before = 0;
      for (int64_t queries = 1; queries <= 300; ++queries) {
        const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F32, {1, 16, queries, 128});
        const kva_tensor cache = kva::tensor(nullptr, format, {1, kv_heads, 4096, 128});
        const kva_plan plan = context().plan(kva::attention(rows, cache, cache, rows));
        ASSERT_GE(plan.workspace_bytes, std::exchange(before, plan.workspace_bytes)) << queries;
      }
    }
  }
}

TEST_P(ManyCores, PrefillSplitsKeysAndKeepsItsBits) {
  const kva::Context many(options(2 * kThreads));
  const kva::Context one(options(1));
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q4_0}) {
    for (const int64_t queries : {9, 70}) {
      const Case spec{.heads = 4,
                      .queries = queries,
                      .keys = 9001,
                      .key_size = 32,
                      .value_size = 32,
                      .k_format = format,
                      .v_format = format,
                      .mask = Mask::causal};
      const Operands operands(spec);
      const kva_plan plan = many.plan(operands.attention);
      EXPECT_THAT(plan.kernel, HasSubstr("prefill"));
      EXPECT_GT(plan.key_splits, one.plan(operands.attention).key_splits);
      EXPECT_TRUE(same_bits(solve(many, operands.attention), solve(one, operands.attention)))
          << describe(spec);
      expect_within_bound(operands.attention);
    }
  }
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
