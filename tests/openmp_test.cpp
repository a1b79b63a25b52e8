// A program that uses OpenMP itself.
#include <omp.h>

#include "support.h"

namespace kvattn::testing {
namespace {

constexpr Case kLongCase{
    .heads = 12, .kv_heads = 3, .keys = 5000, .key_size = 32, .value_size = 32};

kva::Context with_threads(int threads) {
  return kva::Context({.struct_size = sizeof(kva_context_options), .threads = threads});
}

TEST(OpenMp, CallsMayComeFromInsideAParallelRegion) {
  const Operands operands(kLongCase);
  const Answer expected = solve(with_threads(1), operands.attention);
  const kva::Context shared = with_threads(3);
  const int usual = omp_get_max_active_levels();
  for (const int levels : {1, 2}) {
    omp_set_max_active_levels(levels);
    int right = 0;
#pragma omp parallel for num_threads(4) reduction(+ : right)
    for (int i = 0; i < 8; ++i) {
      const Answer answer = i % 2 == 0 ? solve(shared, operands.attention)
                                       : solve(with_threads(2), operands.attention);
      right += same_bits(answer, expected) ? 1 : 0;
    }
    EXPECT_EQ(right, 8);
  }
  omp_set_max_active_levels(usual);
}

TEST(OpenMp, AChildGetsItsAnswerThoughOnlyTheProgramHadStartedThreads) {
  const Operands operands(kLongCase);
  const Answer expected = solve(with_threads(1), operands.attention);
  int threads = 0;
#pragma omp parallel num_threads(3) reduction(+ : threads)
  ++threads;
  ASSERT_EQ(threads, 3);
  EXPECT_TRUE(holds_in_a_child(
      [&] { return same_bits(solve(with_threads(3), operands.attention), expected); }));
}

}  // namespace
}  // namespace kvattn::testing
