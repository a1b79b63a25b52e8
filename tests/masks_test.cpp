#include <cfloat>
#include <cstring>

#include "support.h"

namespace kvattn::testing {
namespace {

using ::testing::ElementsAre;

// Expected values here are worked out by hand, so the reference is tested too.
KVATTN_TEST_SUITE(Masks, kCpu | kGpus | kReference);

constexpr Case kMasked{.keys = 700, .key_size = 32, .value_size = 32, .mask = Mask::causal};

// All logits are 0 and key j has the value j, so an output is the mean of the keys it sees.
class Counting : public Operands {
 public:
  Counting(int64_t queries, int64_t keys, int64_t heads = 1)
      : Operands({.heads = heads, .queries = queries, .keys = keys, .key_size = 1, .value_size = 1},
                 Contents::zero_cache) {
    fill(v.tensor(), [](const Index& at) { return static_cast<float>(at.token); });
  }
};

auto about(float value) { return FloatNear(value, 2e-4F * value); }

TEST_P(Masks, CausalLinesTheLastQueryUpWithTheLastKey) {
  Counting wide(3, 128);
  wide.attention.window = KVA_WINDOW_CAUSAL;
  EXPECT_THAT(solve(context(), wide.attention).output,
              ElementsAre(about(62.5), about(63), about(63.5)));

  Counting tall(5, 2);
  tall.attention.window = KVA_WINDOW_CAUSAL;
  const Answer answer = solve(context(), tall.attention);
  EXPECT_THAT(answer.output, ElementsAre(0, 0, 0, 0, about(0.5)));
  EXPECT_THAT(answer.log_sum_exp,
              ElementsAre(-INFINITY, -INFINITY, -INFINITY, 0, about(std::log(2.0F))));
}

TEST_P(Masks, AWindowIncludesBothEndsAndFollowsPositions) {
  for (const int queries : {2, 40}) {
    Counting counting(queries, 300);
    const int32_t first_query = 1100;
    const int32_t first_key = 1000;
    counting.attention.window = KVA_WINDOW_SLIDING;
    counting.attention.window_left = 7;
    counting.attention.window_right = 2;
    counting.attention.query_positions = kva::indices(&first_query, 1);
    counting.attention.key_positions = kva::indices(&first_key, 1);
    const Answer answer = solve(context(), counting.attention);
    for (int query = 0; query < queries; ++query)
      EXPECT_THAT(answer.output[query], about(97.5F + static_cast<float>(query)));
    EXPECT_THAT(answer.log_sum_exp, Each(about(std::log(10.0F))));
  }
}

TEST_P(Masks, WithoutAMaskEveryQuerySeesEveryKeyOfItsSequence) {
  for (const int queries : {1, 40}) {
    Counting counting(queries, 201);
    EXPECT_THAT(solve(context(), counting.attention).output, Each(about(100)));
    const int32_t length = 11;
    counting.attention.key_lengths = kva::indices(&length, 1);
    EXPECT_THAT(solve(context(), counting.attention).output, Each(about(5)));
  }
}

TEST_P(Masks, AlibiUsesBothHalvesOfTheSlopeTable) {
  Counting counting(1, 2, 12);
  counting.attention.alibi_max_bias = 8;
  const std::array exponents{1.0F, 2.0F, 3.0F, 4.0F, 5.0F, 6.0F,
                             7.0F, 8.0F, 0.5F, 1.5F, 2.5F, 3.5F};
  const Answer answer = solve(context(), counting.attention);
  for (int head = 0; head < 12; ++head) {
    EXPECT_THAT(answer.output[head], about(1 / (1 + std::exp(-std::exp2(-exponents[head])))));
  }
}

TEST_P(Masks, AQueryThatSeesNothingGivesZerosAndLeavesTheOthersAlone) {
  for (Case spec : on_every_path(kMasked)) {
    for (const bool sinks : {false, true}) {
      spec.sinks = sinks;
      const Operands operands(spec);
      Answer expected = solve(context(), operands.attention);
      for (int64_t head = 0; head < spec.heads; ++head)
        std::fill_n(&expected.output[head * spec.queries * 32], 32, 0.0F);
      fill_with(token_range(operands.mask.tensor(), 0, 1), -INFINITY);
      EXPECT_TRUE(same_bits(solve(context(), operands.attention).output, expected.output))
          << describe(spec);
    }
  }
}

TEST_P(Masks, TheMostNegativeFiniteEntryGivesFiniteOutput) {
  for (Case spec : on_every_path(kMasked)) {
    for (const auto& [format, entry] :
         {std::pair{KVA_FORMAT_F16, -65504.0F}, std::pair{KVA_FORMAT_F32, -FLT_MAX}}) {
      spec.mask_format = format;
      const Operands operands(spec);
      fill_with(token_range(operands.mask.tensor(), 0, 1), entry);
      EXPECT_THAT(solve(context(), operands.attention).output,
                  Each(::testing::AllOf(FloatNear(0, 2), ::testing::Ne(0))))
          << describe(spec);
    }
  }
}

TEST_P(Masks, HiddenCellsCannotChangeABit) {
  const auto is_hidden = [](int64_t key) {
    return key % 5 == 2 || (key >= 120 && key < 400) || key >= 650;
  };
  for (const kva_format format : kva::formats()) {
    for (const int queries : {1, 3, 9}) {
      if (!takes_next_case()) continue;
      const Operands operands({.queries = queries,
                               .keys = 700,
                               .k_format = format,
                               .v_format = format,
                               .mask = Mask::causal,
                               .softcap = queries == 3 ? 30.0F : 0});
      fill(operands.mask.tensor(),
           [&](const Index& at) { return is_hidden(at.i) ? -INFINITY : 0; });
      const auto solve_with = [&](int byte) {
        for (int64_t key = 0; key < 700; ++key) {
          if (!is_hidden(key)) continue;
          for (const Array* cache : {&operands.k, &operands.v}) {
            std::memset(row_of(cache->tensor(), {.token = key}), byte, kva::row_bytes(format, 128));
          }
        }
        return solve(context(), operands.attention);
      };
      const Answer with_zeros = solve_with(0);
      EXPECT_TRUE(same_bits(solve_with(0xFF), with_zeros))
          << "NaN in " << kva::describe(format).name;
      EXPECT_TRUE(same_bits(solve_with(0x7B), with_zeros))
          << "huge values in " << kva::describe(format).name;
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
