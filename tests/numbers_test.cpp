// Ways in which attention kernels lose numbers.
#include <random>

#include "harness/conformance.h"
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Numbers, kCpu | kGpus);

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

// The loud channel averages away as the context grows, and a bias in the others would not.
TEST_P(Numbers, QuietChannelsOfVSurviveALoudOne) {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  for (const Case& spec :
       on_every_path({.heads = 2, .keys = 8192, .key_size = 32, .value_size = 64})) {
    const Operands operands(spec);
    fill(operands.q.tensor(), [&](const Index& /*at*/) { return 0.1F * normal(engine); });
    fill(operands.v.tensor(), [&](const Index& at) {
      return at.i == 0 ? 3000 * normal(engine) : 0.1F + 0.1F * normal(engine);
    });
    expect_within_bound(operands.attention, Data::loud_values);
  }
}

// One key stands out, and each of the others is just under half a step of a byte, then of 12 bits.
TEST_P(Numbers, ALongTailOfTinyWeightsIsNotLost) {
  for (Case spec : on_every_path({.keys = 256, .key_size = 32, .value_size = 32})) {
    spec.k_format = KVA_FORMAT_F32;
    const Operands operands(spec);
    fill(operands.q.tensor(), [](const Index& at) { return at.i == 0 ? std::sqrt(32.0F) : 0; });
    fill(operands.v.tensor(),
         [](const Index& at) { return (at.token == 5) == (at.i % 2 == 0) ? 1.0F : -1.0F; });
    for (const float lead : {6.35F, 9.15F}) {
      fill(operands.k.tensor(), [&](const Index& at) { return at.token == 5 ? lead : 0; });
      expect_within_bound(operands.attention, Data::loud_values);
    }
  }
}

// One key stands out, and the others form two runs whose weights round differently.
TEST_P(Numbers, RoundingErrorsThatFollowVStayWithinTheBound) {
  for (Case spec : on_every_path({.keys = 256, .key_size = 32, .value_size = 32})) {
    spec.k_format = KVA_FORMAT_F32;
    const Operands operands(spec);
    fill(operands.q.tensor(), [](const Index& at) { return at.i == 0 ? std::sqrt(32.0F) : 0; });
    fill(operands.v.tensor(),
         [](const Index& at) { return (at.token % 128 < 64) == (at.i % 2 == 0) ? 1.0F : -1.0F; });
    for (const auto& gaps : {std::pair(6.3F, 12.0F), {6.3F, 6.15F}, {6.7F, 5.9F}, {7.5F, 9.0F}}) {
      fill(operands.k.tensor(), [&](const Index& at) {
        return at.token == 133 ? 0 : at.token % 128 < 64 ? -gaps.first : -gaps.second;
      });
      expect_within_bound(operands.attention, Data::loud_values);
    }
  }
}

TEST_P(Numbers, AQuietBlockOfVSurvivesALoudOne) {
  for (const Case& spec : on_every_path({.keys = 512, .key_size = 32, .value_size = 64})) {
    const Operands operands(spec);
    fill_with(operands.q.tensor(), 0);
    fill(operands.v.tensor(), [](const Index& at) {
      return at.i >= 32 ? 0.3F : at.token % 2 == 0 ? 100.0F : -100.0F;
    });
    expect_within_bound(operands.attention, Data::loud_values);
  }
}

TEST_P(Numbers, ValuesOfAnySizeKeepTheirAccuracy) {
  for (const int queries : {1, 19}) {
    for (const int exponent : {-80, 0, 110}) {
      const Operands operands({.queries = queries, .keys = 400, .v_format = KVA_FORMAT_BF16});
      // Whole tiles of zeros must still count in the denominator.
      fill(operands.v.tensor(), [&](const Index& at) {
        return at.token / 128 == 1
                   ? 0
                   : std::ldexp(std::sin(static_cast<float>(at.token * at.i)), exponent);
      });
      expect_within_bound(operands.attention);
    }
  }
}

TEST_P(Numbers, KeysOfAnySizeKeepTheirAccuracy) {
  for (const kva_format format : {KVA_FORMAT_F32, KVA_FORMAT_BF16}) {
    for (const int queries : {1, 19}) {
      for (const int exponent : {-100, 120}) {
        SCOPED_TRACE(exponent);
        const Operands operands({.queries = queries, .keys = 150, .k_format = format});
        fill(operands.q.tensor(), [&](const Index& at) {
          return std::ldexp(2 + std::cos(static_cast<float>(at.head + at.i * at.i)), 1 - exponent);
        });
        fill(operands.k.tensor(), [&](const Index& at) {
          return std::ldexp(1 + std::sin(static_cast<float>(at.token * at.i)), exponent);
        });
        expect_within_bound(operands.attention);
      }
    }
  }
}

TEST_P(Numbers, ChannelsOfKBeyondVDoNotCostVItsAccuracy) {
  for (const auto& [queries, size] : {std::pair{1, 32}, {1, 44}, {19, 32}, {19, 44}}) {
    const Operands operands({.queries = queries,
                             .keys = 150,
                             .key_size = 72,
                             .value_size = size,
                             .k_format = KVA_FORMAT_F32,
                             .v_format = KVA_FORMAT_F32,
                             .v_inside_k = true});
    fill(operands.k.tensor(), [size = size](const Index& at) {
      return std::ldexp(std::sin(static_cast<float>(at.token * at.i)), at.i < size ? -40 : 0);
    });
    expect_within_bound(operands.attention);
  }
}

TEST_P(Numbers, RepeatedValuesInKDoNotErrTogether) {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  for (const float bias : {10.0F, 14.0F, 19.4F}) {
    const Operands operands(
        {.queries = 32, .keys = 256, .key_size = 256, .k_format = KVA_FORMAT_BF16});
    fill(operands.q.tensor(), [&](const Index& /*at*/) { return 1 + normal(engine); });
    fill(operands.k.tensor(), [&](const Index& /*at*/) { return bias + normal(engine); });
    kva_attention attention = operands.attention;
    EXPECT_LT(compare(solve(context(), attention), solve(reference(), attention)).mean, 1e-4);
  }
}

// The logits are in the thousands, where f32 is too coarse for the bound of `exact`.
TEST_P(Numbers, ALargeKeyBiasThatPositionsTurnIsWithinTheHardBound) {
  for (const auto& [format, queries] : {std::pair{KVA_FORMAT_Q8_0, 1},
                                        {KVA_FORMAT_TURBO4, 1},
                                        {KVA_FORMAT_F32, 9},
                                        {KVA_FORMAT_Q5_1, 9}}) {
    expect_conformance({.queries = queries,
                        .keys = 2048,
                        .k_format = format,
                        .data = Data::rotary_bias,
                        .key_bias = 400,
                        .window = KVA_WINDOW_CAUSAL},
                       {&context(), 1}, {KVA_PRECISION_DEFAULT});
  }
}

// The window starts at the last key of a GPU's tile.
TEST_P(Numbers, OneWildKeyLeavesTheOthersAccurate) {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  const Operands operands({.keys = 200, .window = KVA_WINDOW_SLIDING, .window_left = 199 - 63});
  fill(operands.q.tensor(), [&](const Index& /*at*/) { return 1 + normal(engine); });
  fill(operands.k.tensor(),
       [&](const Index& at) { return at.token == 63 ? -1000 : normal(engine); });
  expect_within_bound(operands.attention, Data::outlier_channels);
}

// For data that spoils the other queries' rows.
void expect_sound_queries(const kva::Context& context, const Operands& operands, int64_t begin,
                          int64_t end) {
  const auto chosen = [&](const Answer& all) {
    const int64_t queries = operands.attention.q.tokens;
    Answer some{.size = all.size};
    for (int64_t row = 0; row < std::ssize(all.log_sum_exp); ++row) {
      if (row % queries < begin || row % queries >= end) continue;
      const auto first = all.output.begin() + row * all.size;
      some.output.insert(some.output.end(), first, first + all.size);
      some.log_sum_exp.push_back(all.log_sum_exp[row]);
    }
    return some;
  };
  const Errors errors = compare(chosen(solve(context, operands.attention)),
                                chosen(solve(reference(), operands.attention)));
  EXPECT_LE(errors.share_of(error_bound(operands.attention, Data::rotary_bias)), 1);
}

TEST_P(Numbers, APaddingQueryThatIsNotFiniteLeavesTheOthersAccurate) {
  for (const float fault : {NAN, INFINITY}) {
    const Operands operands({.heads = 2,
                             .queries = 16,
                             .keys = 256,
                             .k_format = KVA_FORMAT_Q8_0,
                             .data = Data::rotary_bias,
                             .key_bias = 400,
                             .mask = Mask::causal});
    fill(operands.mask.tensor(), [](const Index& at) { return at.token == 15 ? -INFINITY : 0; });
    fill_with(token_range(operands.q.tensor(), 15, 1), fault);
    expect_sound_queries(context(), operands, 0, 15);
  }
}

// The last key is alone in its tile.
TEST_P(Numbers, AWildLastKeyLeavesEarlierQueriesAccurate) {
  const Operands operands({.heads = 2,
                           .queries = 16,
                           .keys = 129,
                           .k_format = KVA_FORMAT_F32,
                           .window = KVA_WINDOW_CAUSAL,
                           .sinks = true});
  fill(token_range(operands.k.tensor(), 128, 1),
       [](const Index& at) { return 1e8F * std::sin(static_cast<float>(at.i)); });
  expect_sound_queries(context(), operands, 0, 15);
}

// Only query 0 sees key 63, the last of a GPU's tile. Its other value is near f16's limit, once
// scaled.
TEST_P(Numbers, AKeyWithANanDoesNotSpoilLaterTiles) {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  for (const auto& [value, offset] : {std::pair{15.0F, 0.0F}, {1020.0F, -8.0F}}) {
    const Operands operands({.heads = 2,
                             .queries = 16,
                             .keys = 200,
                             .window = KVA_WINDOW_SLIDING,
                             .window_left = 184 - 63});
    fill(operands.k.tensor(), [&, wild = value, shift = offset](const Index& at) {
      if (at.token == 63 && at.i == 0) return NAN;
      if (at.i != 2) return normal(engine);
      return at.token == 63 ? wild : normal(engine) + shift;
    });
    expect_sound_queries(context(), operands, 1, 16);
  }
}

// A GPU takes its reference from keys 4 and 12.
TEST_P(Numbers, AKeyWithANanDoesNotHideTheOthersBias) {
  const Operands operands({.heads = 2,
                           .queries = 16,
                           .keys = 16,
                           .k_format = KVA_FORMAT_F32,
                           .data = Data::rotary_bias,
                           .key_bias = 150,
                           .window = KVA_WINDOW_CAUSAL});
  fill_with(token_range(operands.k.tensor(), 12, 1), NAN);
  expect_sound_queries(context(), operands, 0, 12);
}

TEST_P(Numbers, SubnormalHalvesInVCount) {
  for (const int queries : {1, 19}) {
    const Operands operands({.queries = queries, .keys = 100, .key_size = 32, .value_size = 32});
    fill(operands.v.tensor(),
         [](const Index& at) { return 1e-6F * std::sin(static_cast<float>(at.token * at.i)); });
    expect_within_bound(operands.attention);
  }
}

TEST_P(Numbers, ALargeBlockMinimumInKCostsNoAccuracy) {
  std::mt19937 engine;
  std::normal_distribution<float> normal;
  const Operands operands({.queries = 8, .keys = 256, .k_format = KVA_FORMAT_Q5_1});
  float previous = 0;
  fill(operands.q.tensor(), [&](const Index& at) {  // every four values sum to 0
    if (at.i % 4 == 3) return -std::exchange(previous, 0.0F);
    const float value = normal(engine);
    previous += value;
    return value;
  });
  fill(operands.k.tensor(), [&](const Index& at) {
    return normal(engine) + 2000 * std::sin(static_cast<float>(at.token));
  });
  kva_attention attention = operands.attention;
  // Matrix units round Q and K to 11 bits, and only `exact` gives a GPU more.
  if (context().info().memory != KVA_MEMORY_HOST) attention.precision = KVA_PRECISION_EXACT;
  EXPECT_LT(compare(solve(context(), attention), solve(reference(), attention)).mean, 1e-4);
}

TEST_P(Numbers, ACapOfAnySizeWorks) {
  for (Case spec : on_every_path(kSmall)) {
    for (const float cap : {1e-42F, 1e19F, std::numeric_limits<float>::max()}) {
      spec.softcap = cap;
      const Operands operands(spec);
      expect_within_bound(operands.attention);
    }
  }
}

TEST_P(Numbers, AlibiOfTheLeastStrengthIsStillOn) {
  for (const Case& spec : on_every_path(kSmall)) {
    const Operands operands(spec);
    kva_attention attention = operands.attention;
    attention.alibi_max_bias = 1e-42F;
    expect_within_bound(attention);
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

KVATTN_TEST_SUITE(CpuNumbers, kCpu);

TEST_P(CpuNumbers, AnInfinityInVGivesTheSameBitsOnAnyThreads) {
  const kva::Context many(options(16));
  const kva::Context one(options(1));
  for (Case spec : on_every_path({.keys = 128, .key_size = 64, .value_size = 64})) {
    spec.window = KVA_WINDOW_CAUSAL;
    const Operands operands(spec);
    constexpr uint16_t kInfinity = 0x7C00;  // one value in f16, or else the first block's scale
    std::memcpy(row_of(operands.v.tensor(), {.token = 70}), &kInfinity, sizeof kInfinity);
    const Answer answer = solve(many, operands.attention);
    EXPECT_THAT(answer.output, Each(::testing::IsNan())) << describe(spec);
    EXPECT_TRUE(same_bits(answer, solve(one, operands.attention))) << describe(spec);
  }
}

// The others' weights are a fraction of the loud row's step, which is where bytes round worst.
TEST_P(CpuNumbers, OneLoudRowOfVInATileIsWithinBound) {
  for (uint32_t seed = 0; seed < 16; ++seed) {
    for (const kva_format format : {KVA_FORMAT_Q4_0, KVA_FORMAT_Q4_1}) {
      const Operands operands({.queries = seed % 4 == 0 ? 1 : 9,
                               .keys = 128,
                               .key_size = 32,
                               .value_size = 32,
                               .v_format = format,
                               .seed = seed});
      fill_with(operands.q.tensor(), 0);
      const std::vector<float> values = values_of(operands.v.tensor());
      fill(operands.v.tensor(), [&](const Index& at) {
        return values[at.token * 32 + at.i] * (at.token == 20 ? 1000.0F : 1.0F);
      });
      expect_within_bound(operands.attention, Data::loud_values);
    }
  }
}

// Rounding Q then moves all of a row's logits alike, which only a softmax of its own cancels.
TEST_P(CpuNumbers, WhatKeysShareMovesNeitherTheLogSumExpNorASink) {
  for (const kva_format format : {KVA_FORMAT_Q4_0, KVA_FORMAT_Q5_0, KVA_FORMAT_IQ4_NL}) {
    for (const bool has_sinks : {false, true}) {
      const Operands operands({.heads = 64, .keys = 64, .k_format = format, .sinks = has_sinks});
      fill_with(operands.k.tensor(), 3);
      if (has_sinks) fill_with(operands.attention.sinks, 15);
      const Answer expected = solve(reference(), operands.attention);
      const Answer answer = solve(context(), operands.attention);
      EXPECT_THAT(answer.log_sum_exp, ::testing::Pointwise(FloatNear(2e-3), expected.log_sum_exp));
      EXPECT_LE(compare(answer, expected).mean, 2e-4) << kva::describe(format).name;
    }
  }
}

TEST_P(CpuNumbers, ACallWithFewRowsIsWithinBound) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    for (const int64_t heads : {1, 2, 4, 8}) {
      const Operands operands({.heads = heads,
                               .keys = 64,
                               .key_size = 32,
                               .value_size = 32,
                               .k_format = KVA_FORMAT_Q4_0,
                               .v_format = KVA_FORMAT_Q4_0,
                               .seed = seed});
      expect_within_bound(operands.attention);
    }
  }
}

// In one byte, all of a block of Q but its first channel rounds to 0, and just those tell keys
// apart.
TEST_P(CpuNumbers, SmallChannelsOfQStillCount) {
  for (const int64_t queries : {1, 19}) {
    const Operands operands({.queries = queries, .keys = 256, .k_format = KVA_FORMAT_Q4_0});
    fill(operands.q.tensor(), [](const Index& at) { return at.i % 32 == 0 ? 5 : 5.0F / 260; });
    const std::vector<float> noise = values_of(operands.k.tensor());
    fill(operands.k.tensor(), [&](const Index& at) {
      const float side = at.token % 2 == 0 ? 1 : -1;
      return at.i % 32 == 0 ? 0 : side + 0.3F * noise[at.token * 128 + at.i];
    });
    expect_within_bound(operands.attention);
  }
}

TEST_P(Numbers, ANarrowOutputIsTheF32ResultRoundedOnce) {
  for (const Case& spec : on_every_path(kSmall)) {
    for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_BF16}) {
      Operands operands(spec);
      const Array narrow(format, shape_of(operands.output.tensor()));
      const Array rounded(format, shape_of(operands.output.tensor()));
      attend(context(), operands.attention);
      encode(context(), operands.output.tensor(), rounded.tensor());
      operands.attention.output = narrow.tensor();
      attend(context(), operands.attention);
      EXPECT_TRUE(same_bits(values_of(narrow.tensor()), values_of(rounded.tensor())))
          << describe(spec);
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
