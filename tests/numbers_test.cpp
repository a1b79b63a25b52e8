// Ways in which attention kernels lose numbers.
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Numbers, false);

constexpr Case kSmall{.keys = 700, .key_size = 32, .value_size = 32};

TEST_P(Numbers, AccumulatorsDoNotOverflow) {
  for (const Case& spec : on_every_path({.keys = 4096, .key_size = 32, .value_size = 32})) {
    const Operands operands(spec, Operands::Contents::zero_cache);
    fill_with(operands.q.tensor(), 0);
    fill_with(operands.v.tensor(), 1024);
    const float stored = values_of(operands.v.tensor())[0];
    EXPECT_THAT(solve(context(), operands.attention).output, Each(FloatNear(stored, 0.2)))
        << describe(spec);
  }
}

TEST_P(Numbers, LogitsBeyondHalfPrecisionGiveTheMeanOfV) {
  for (const Case& spec : on_every_path({.keys = 700})) {
    const Operands operands(spec);
    fill_with(operands.q.tensor(), 300);
    fill_with(operands.k.tensor(), 300);
    const Answer answer = solve(context(), operands.attention);
    fill_with(operands.q.tensor(), 0);
    EXPECT_LT(compare(answer, {solve(reference(), operands.attention).output, {}, 128}).mean, 1e-5)
        << describe(spec);
  }
}

TEST_P(Numbers, ErrorDoesNotGrowWithContext) {
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q8_0}) {
    Operands operands({.heads = 2,
                       .queries = 9,
                       .keys = 262144,
                       .key_size = 32,
                       .value_size = 32,
                       .k_format = format,
                       .v_format = format,
                       .data = Data::shifted_values});
    expect_within_bound(operands.attention);
    operands.attention.q.tokens = operands.attention.output.tokens = 1;
    expect_within_bound(operands.attention);
  }
}

TEST_P(Numbers, ASharpSoftmaxIsWithinTheHardBound) {
  for (const Case& spec : on_every_path({.keys = 700})) {
    Operands operands(spec);
    for (const float scale : {0.5F, 2.0F, -2.0F}) {
      operands.attention.scale = scale;
      expect_within_bound(operands.attention, Data::outlier_channels);
    }
  }
}

TEST_P(Numbers, ALoudValueThatOnlyLaterQueriesSeeLeavesTheOthersAccurate) {
  for (Case spec : on_every_path(kSmall)) {
    spec.window = KVA_WINDOW_CAUSAL;
    const Operands operands(spec);
    fill_with(token_range(operands.v.tensor(), spec.keys - 1, 1), 30000);
    expect_within_bound(operands.attention);
  }
}

TEST_P(Numbers, ASinkCountsOnceHoweverKeysAreSplit) {
  for (const int keys : {128, 2048}) {
    for (const Case& spec :
         on_every_path({.keys = keys, .key_size = 32, .value_size = 32, .sinks = true})) {
      const Operands operands(spec, Operands::Contents::zero_cache);
      fill_with(operands.v.tensor(), 1);
      fill_with(operands.sinks.tensor(), std::log(static_cast<float>(keys)));
      const Answer answer = solve(context(), operands.attention);
      EXPECT_THAT(answer.output, Each(FloatNear(0.5, 1e-3))) << describe(spec);
      EXPECT_THAT(answer.log_sum_exp,
                  Each(FloatNear(std::log(2.0F * static_cast<float>(keys)), 1e-3)));
    }
  }
}

TEST_P(Numbers, AHugeSinkLeavesNearlyNothing) {
  for (Case spec : on_every_path(kSmall)) {
    spec.sinks = true;
    const Operands operands(spec);
    fill_with(operands.sinks.tensor(), 100);
    EXPECT_THAT(solve(context(), operands.attention).output, Each(FloatNear(0, 1e-30)))
        << describe(spec);
  }
}

TEST_P(Numbers, ANaNReachesTheRowsThatSeeItAndNoOthers) {
  for (Case spec : on_every_path(kSmall)) {
    spec.window = KVA_WINDOW_CAUSAL;
    for (const auto cache : {&Operands::k, &Operands::v}) {
      Operands operands(spec);
      std::ranges::fill((operands.*cache).bytes().last(kva::row_bytes(spec.k_format, 32)),
                        std::byte{0xFF});
      const Answer answer = solve(context(), operands.attention);
      for (int64_t i = 0; i < std::ssize(answer.output); ++i) {
        ASSERT_EQ(std::isnan(answer.output[i]), i / 32 % spec.queries == spec.queries - 1)
            << describe(spec);
      }
    }
  }
}

TEST_P(Numbers, ANarrowOutputIsTheF32ResultRoundedOnce) {
  for (const Case& spec : on_every_path(kSmall)) {
    for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_BF16}) {
      Operands operands(spec);
      const Array narrow(format, shape_of(operands.output.tensor()));
      const Array rounded(format, shape_of(operands.output.tensor()));
      context().attend(operands.attention);
      context().encode(operands.output.tensor(), rounded.tensor());
      operands.attention.output = narrow.tensor();
      context().attend(operands.attention);
      EXPECT_TRUE(same_bits(values_of(narrow.tensor()), values_of(rounded.tensor())))
          << describe(spec);
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
