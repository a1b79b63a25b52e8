#include "harness/conformance.h"

#include "support.h"

namespace kvattn::testing {
namespace {

class Conformance : public ::testing::TestWithParam<Family> {};
INSTANTIATE_TEST_SUITE_P(, Conformance, ::testing::ValuesIn(conformance_families()),
                         [](const auto& family) { return std::string(family.param.name); });

// All the CPU's targets at once, since the reference takes most of the time.
TEST_P(Conformance, EveryTargetIsWithinTheAccuracyTable) {
  const std::vector<kva::Context> contexts = available_contexts(2, KVA_BACKEND_CPU);
  ASSERT_FALSE(contexts.empty());
  ASSERT_FALSE(GetParam().cases.empty());
  for (int index = 0; const Case& spec : GetParam().cases) {
    if (is_sampled(index++)) expect_conformance(spec, contexts);
  }
}

TEST(Judging, NoticesEachKindOfWrongAnswer) {
  const Answer right{{3, 4, 0, 0}, {1, -INFINITY}, 2};
  EXPECT_EQ(compare(right, right).share_of(1e-10), 0);
  EXPECT_NEAR(compare({{3, 4.5, 0, 0}, right.log_sum_exp}, right).worst, 0.01, 1e-9);
  EXPECT_GT(compare({{3, NAN, 0, 0}, right.log_sum_exp}, right).share_of(1e-4), 1);
  EXPECT_GT(compare({{3, 4, 1e-35, 0}, right.log_sum_exp}, right).share_of(1e-4), 1);
  EXPECT_GT(compare({right.output, {1.1, -INFINITY}}, right).share_of(1e-4), 1);
  EXPECT_GT(compare({right.output, {1, 0}}, right).share_of(1e-4), 1);
}

KVATTN_TEST_SUITE(Plans, kCpu);

std::string arithmetic(std::string_view set, kva_format format, bool is_value, bool is_prefill) {
  const kva_format_info info = kva::describe(format);
  const std::string_view name = info.name;
  const bool is_x86 = set.starts_with("avx");
  const bool arm_bytes = set == "dotprod" || set == "i8mm";
  const bool wide_bytes = arm_bytes || set == "avx512" || set == "avxvnni";
  const std::string many_rows = is_x86 ? "int16" : "f32";
  if (info.block_values == 1) return is_prefill ? many_rows : "f32";
  if (set == "portable") return is_prefill ? "f32" : "f32-tile";

  bool fits_bytes = is_x86 || arm_bytes;
  if (name == "q8_0") {
    fits_bytes = arm_bytes;
  } else if (name.starts_with("turbo")) {  // tables of fractions, which only V may round
    fits_bytes = is_value && (wide_bytes || (is_x86 && name == "turbo2"));
  } else if (name == "iq4_nl") {
    fits_bytes = wide_bytes;
  }
  if (is_prefill && is_x86 && !is_value) return "int16";
  return fits_bytes ? "int8" : is_prefill ? many_rows : "int16";
}

TEST_P(Plans, EveryPairHasTheTunedKernels) {
  for (const kva_format k : kva::formats()) {
    for (const kva_format v : kva::formats()) {
      for (const int queries : {1, 64}) {
        const auto side = [&](kva_format format, bool is_value) {
          return std::string(kva::describe(format).name)
              .append(":")
              .append(arithmetic(GetParam().variant, format, is_value, queries > 1));
        };
        const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F32, {1, 7, queries, 128});
        const auto cache = [](kva_format format) {
          return kva::tensor(nullptr, format, {.size = 128});
        };
        EXPECT_EQ(context().plan(kva::attention(rows, cache(k), cache(v), rows)).kernel,
                  "cpu " + std::string(GetParam().variant) +
                      (queries == 1 ? " decode" : " prefill") + " K=" + side(k, false) +
                      " V=" + side(v, true));
      }
    }
  }
}

TEST_P(Plans, WorkspaceIsFlatAndWithinItsStatedBound) {
  constexpr std::array<std::pair<int, double>, 3> kMebibytesPerThread{
      {{128, 1.1}, {256, 2.2}, {1024, 3}}};
  for (const kva_format format : kva::formats()) {
    for (const int64_t queries : {1, 8, 512, 2048}) {
      for (const auto& bound : kMebibytesPerThread) {
        const auto workspace = [&](int64_t keys) {
          const kva_tensor rows =
              kva::tensor(nullptr, KVA_FORMAT_F32, {1, 32, queries, bound.first});
          const kva_tensor cache = kva::tensor(nullptr, format, {1, 8, keys, bound.first});
          kva_attention attention = kva::attention(rows, cache, cache, rows);
          attention.window = KVA_WINDOW_CAUSAL;
          const int64_t usual = context().plan(attention).workspace_bytes;
          attention.precision = KVA_PRECISION_EXACT;
          return std::max(usual, context().plan(attention).workspace_bytes);
        };
        EXPECT_LE(workspace(4096), context().info().threads * bound.second * (1 << 20));
        for (const int64_t keys : {1, 512, 131072, 1 << 20})
          EXPECT_EQ(workspace(keys), workspace(4096));
      }
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
