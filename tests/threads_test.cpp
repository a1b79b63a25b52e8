#include <thread>

#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Threads, kCpu);

constexpr Case kCase{.heads = 12,
                     .kv_heads = 3,
                     .keys = 5000,
                     .key_size = 32,
                     .value_size = 32,
                     .mask = Mask::ragged};

TEST_P(Threads, TheirNumberCannotChangeABit) {
  std::vector<Case> cases = on_every_path(kCase);
  cases.push_back(
      {.queries = 200, .keys = 300, .data = Data::outlier_channels, .mask = Mask::causal});
  cases.push_back({.heads = 32, .kv_heads = 8, .keys = 300, .k_format = KVA_FORMAT_TURBO3});
  for (const Case& spec : cases) {
    const Operands operands(spec);
    const Answer expected = solve(kva::Context(options(1)), operands.attention);
    for (const int threads : {1, 2, 3, 7}) {
      context().set_threads(threads);
      EXPECT_TRUE(same_bits(solve(context(), operands.attention), expected))
          << threads << " threads: " << describe(spec);
    }
  }
}

TEST_P(Threads, TheCallerMaySupplyThem) {
  using Task = void (*)(void*, int32_t);
  const kva_parallel_for side_by_side = [](void* tasks, int32_t count, Task task, void* argument) {
    *static_cast<int*>(tasks) += count;
    std::vector<std::thread> threads(count);
    for (int32_t i = 0; i < count; ++i) threads[i] = std::thread(task, argument, i);
    for (std::thread& thread : threads) thread.join();
  };
  const kva_parallel_for backwards = [](void* tasks, int32_t count, Task task, void* argument) {
    *static_cast<int*>(tasks) += count;
    while (count > 0) task(argument, --count);
  };
  for (const kva_parallel_for parallel_for : {side_by_side, backwards}) {
    for (const Case& spec : on_every_path(kCase)) {
      int tasks = 0;
      kva_context_options own = options(3);
      own.parallel_for = parallel_for;
      own.parallel_for_user = &tasks;
      const Operands operands(spec);
      const kva::Context supplied(own);
      supplied.attend(operands.attention);
      EXPECT_EQ(tasks, 3);
      EXPECT_TRUE(
          same_bits(solve(supplied, operands.attention), solve(context(), operands.attention)));
    }
  }
}

TEST_P(Threads, CallersMayShareAContext) {
  std::vector<std::thread> callers;
  for (const Case& spec : on_every_path(kCase)) {
    callers.emplace_back([this, spec] {
      const Operands operands(spec);
      EXPECT_TRUE(same_bits(solve(context(), operands.attention),
                            solve(kva::Context(options(1)), operands.attention)));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST_P(Threads, AForkedChildStillGetsItsAnswer) {
  const Operands operands(kCase);
  const Answer expected = solve(context(), operands.attention);
  EXPECT_TRUE(
      holds_in_a_child([&] { return same_bits(solve(context(), operands.attention), expected); }));
}

TEST_P(Threads, CallersMayShareACache) {
  constexpr int kCallers = 6;
  constexpr int kRounds = 20;
  const kva::Cache cache(context(), {sizeof(kva_cache_options), kCallers});
  cache.add_layer({sizeof(kva_cache_layer), 1, 32, 32, KVA_FORMAT_Q8_0, KVA_FORMAT_F32});
  const auto generate = [&](int64_t sequence) {
    const Array rows(KVA_FORMAT_F32, {.tokens = 30, .size = 32});
    const Array output(KVA_FORMAT_F32, shape_of(rows.tensor()));
    fill_with(rows.tensor(), sequence);
    const kva_cache_batch own{sizeof own, 0, kva::indices(&sequence, 1)};
    for (int round = 1; round <= kRounds; ++round) {
      cache.append(own, rows.tensor(), rows.tensor());
      cache.attend(own, kva::attention(rows.tensor(), {}, {}, output.tensor()));
      EXPECT_THAT(values_of(output.tensor()), Each(FloatNear(sequence, 0.01)));
      cache.truncate(sequence, round * 25);
      context().set_threads(1 + round % 3);
      EXPECT_GT(context().info().threads * cache.info().used_bytes, 0);
    }
    EXPECT_EQ(cache.length(0, sequence), kRounds * 25);
  };
  std::vector<std::thread> callers(kCallers);
  for (int i = 0; i < kCallers; ++i) callers[i] = std::thread(generate, i);
  for (std::thread& caller : callers) caller.join();
}

TEST_P(Threads, ACallCanBeCancelledMidwayAndTheContextStillWorks) {
  const kva::Context single(options(1));
  for (const Case& spec : on_every_path(kCase)) {
    const Operands operands(spec);
    const Answer expected = solve(single, operands.attention);
    int polls = 0;
    const kva_launch launch{.struct_size = sizeof launch,
                            .cancelled = [](void* count) -> int32_t {
                              return ++*static_cast<int*>(count) >= 3 ? 1 : 0;
                            },
                            .cancelled_user = &polls};
    EXPECT_EQ(kva_attend(single.get(), &operands.attention, &launch), KVA_CANCELLED);
    EXPECT_EQ(polls, 3);
    EXPECT_EQ(kva_attend(context().get(), &operands.attention, &launch), KVA_CANCELLED);
    EXPECT_TRUE(same_bits(solve(single, operands.attention), expected));
    EXPECT_TRUE(same_bits(solve(context(), operands.attention), expected));
  }
}

}  // namespace
}  // namespace kvattn::testing
