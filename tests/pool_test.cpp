// The threads of a build without OpenMP.
#include <array>
#include <latch>
#include <thread>

#include "backends/cpu/threads.h"
#include "support.h"

namespace kvattn::testing {
namespace {

template <class Work>
void run(int workers, Work work) {
  cpu::run_on_threads(
      workers, [](void* erased, int worker) { (*static_cast<Work*>(erased))(worker); }, &work);
}

// Returns only if that many threads are at work at once.
void meet(int workers) {
  std::latch all(workers);
  run(workers, [&](int /*worker*/) { all.arrive_and_wait(); });
}

TEST(Pool, WorkersHaveTheirOwnNumbersAndTheCallerIsTheFirst) {
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 20000; ++round) {
    const int workers = 2 + round % 5;
    std::array<int, 6> calls{};
    run(workers, [&](int worker) {
      EXPECT_LT(worker, workers);
      EXPECT_EQ(worker == 0, std::this_thread::get_id() == caller);
      ++calls.at(worker);
    });
    ASSERT_EQ(calls[0], 1);
    for (const int count : calls) ASSERT_LE(count, 1);
  }
}

TEST(Pool, WakesThreadsThatSpinOrSleep) {
  for (int round = 0; round < 300; ++round) {
    meet(2 + round % 4);
    std::this_thread::sleep_for(std::chrono::microseconds(round));
  }
}

TEST(Pool, NestedAndConcurrentCallsGetThreadsOfTheirOwn) {
  std::latch all(9);
  run(3, [&](int /*worker*/) { run(3, [&](int /*worker*/) { all.arrive_and_wait(); }); });
}

TEST(Pool, AForkedChildStartsNewThreads) {
  meet(3);
  EXPECT_TRUE(holds_in_a_child([] {
    meet(3);
    return ::testing::AssertionSuccess();
  }));
}

TEST(Pool, AttentionMayBeCalledFromInsideAParallelRegion) {
  const Operands operands(
      {.heads = 12, .kv_heads = 3, .keys = 2000, .key_size = 32, .value_size = 32});
  const kva::Context context({.struct_size = sizeof(kva_context_options), .threads = 3});
  const Answer expected = solve(context, operands.attention);
  std::latch all(4);
  run(4, [&](int /*worker*/) {
    all.arrive_and_wait();
    EXPECT_TRUE(same_bits(solve(context, operands.attention), expected));
  });
}

}  // namespace
}  // namespace kvattn::testing
