#include <sys/wait.h>
#include <unistd.h>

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
      EXPECT_TRUE(same_bits(solve(kva::Context(own), operands.attention),
                            solve(context(), operands.attention)));
      EXPECT_EQ(tasks, 3);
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
  const pid_t child = fork();
  if (child == 0) _exit(same_bits(solve(context(), operands.attention), expected) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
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
