// What is particular to f8_e4m3. The other suites have it among all formats.
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Minifloats, kCpu | kGpus | kReference);

constexpr kva_format kF8 = KVA_FORMAT_F8_E4M3;

// From OCP's definition.
float value_of_e4m3(int code) {
  const int exponent = code >> 3 & 15;
  const auto significand = static_cast<float>(code % 8 + (exponent == 0 ? 0 : 8));
  const float magnitude = std::ldexp(significand, std::max(exponent, 1) - 10);
  return code % 128 == 127 ? NAN : code < 128 ? magnitude : -magnitude;
}

std::vector<int> codes_for(const kva::Context& context, const std::vector<float>& values) {
  const std::vector<uint8_t> bytes(values.size());
  encode(context, kva::tensor(values.data(), KVA_FORMAT_F32, {.size = std::ssize(values)}),
         kva::tensor(bytes.data(), kF8, {.size = std::ssize(values)}));
  return {bytes.begin(), bytes.end()};
}

TEST_P(Minifloats, RoundToNearestEven) {
  std::vector<float> values;
  std::vector<int> expected;
  for (int code = 0; code < 256; ++code) {
    if (code % 128 >= 126) continue;
    const float below = value_of_e4m3(code);
    const float above = value_of_e4m3(code + 1);
    const float tie = (below + above) / 2;
    values.insert(values.end(),
                  {below, std::nextafter(tie, below), tie, std::nextafter(tie, above)});
    expected.insert(expected.end(), {code, code, code + code % 2, code + 1});
  }
  EXPECT_EQ(codes_for(context(), values), expected);
}

TEST_P(Minifloats, SaturateAndKeepNan) {
  EXPECT_THAT(codes_for(context(), {448, 465, -1e30F, INFINITY, -INFINITY, NAN, -NAN, -1e-40F}),
              ::testing::ElementsAre(0x7E, 0x7E, 0xFE, 0x7E, 0xFE, 0x7F, 0x7F, 0x80));
}

TEST_P(Minifloats, AttentionReadsEveryCode) {
  for (const int queries : {1, 19}) {
    Operands operands(
        {.queries = queries, .keys = 1, .key_size = 32, .value_size = 254, .v_format = kF8});
    const auto code_at = [](size_t i) { return static_cast<int>(i + i / 127); };  // but for NaN
    for (size_t i = 0; i < 254; ++i) operands.v.bytes()[i] = static_cast<std::byte>(code_at(i));
    operands.attention.precision = KVA_PRECISION_EXACT;
    const std::vector<float> output = solve(context(), operands.attention).output;
    for (size_t i = 0; i < output.size(); ++i)
      ASSERT_FLOAT_EQ(output[i], value_of_e4m3(code_at(i % 254))) << i;
  }
}

TEST_P(Minifloats, NanSpoilsJustTheQueriesThatSeeIt) {
  for (const int queries : {2, 19}) {
    for (const bool in_keys : {true, false}) {
      Operands operands({.heads = 1,
                         .queries = queries,
                         .keys = 40,
                         .key_size = 32,
                         .value_size = 32,
                         .k_format = kF8,
                         .v_format = kF8,
                         .window = KVA_WINDOW_CAUSAL});
      (in_keys ? operands.k : operands.v).bytes().back() = std::byte(in_keys ? 0x7F : 0xFF);
      const std::vector<float> output = solve(context(), operands.attention).output;
      EXPECT_TRUE(std::isnan(output.back())) << queries << " " << in_keys;
      EXPECT_THAT(std::vector(output.begin(), output.end() - 32), Each(FloatNear(0, 5)));
    }
  }
}

TEST_P(Minifloats, TakeAnyHeadSize) {
  for (const int queries : {1, 19}) {
    const Operands operands({.queries = queries,
                             .keys = 70,
                             .key_size = 21,
                             .value_size = 43,
                             .k_format = kF8,
                             .v_format = kF8,
                             .gap = 1});
    expect_within_bound(operands.attention);
  }
}

TEST(Minifloat, IsOnlyForKAndV) {
  const Operands operands({.q_format = kF8});
  expect_refusal([&] { kva::Context().attend(operands.attention); },
                 "q has format f8_e4m3, but must be f32, f16 or bf16");
}

}  // namespace
}  // namespace kvattn::testing
