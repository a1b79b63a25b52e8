// Short enough to run under qemu, as each model of processor.
#include <cstdlib>

#include "harness/conformance.h"
#include "support.h"

namespace kvattn::testing {
namespace {

TEST(Dispatch, PicksTheBestThatTheProcessorHas) {
  ::testing::internal::CaptureStderr();
  const kva::Context context;
  const std::string said = ::testing::internal::GetCapturedStderr();
  const auto expected = [](const char* variable, const char* otherwise) {
    const char* value = std::getenv(variable);
    return value != nullptr && *value != '\0' ? value : otherwise;
  };
  const char* best = available_contexts(1, KVA_BACKEND_CPU).front().info().variant;
  EXPECT_STREQ(context.info().variant,
               expected("KVATTN_EXPECTED_ISA", expected("KVATTN_ISA", best)));
  if (const char* warning = expected("KVATTN_EXPECTED_WARNING", nullptr)) {
    EXPECT_THAT(said, HasSubstr(warning));
  } else if (expected("KVATTN_EXPECTED_ISA", nullptr) != nullptr) {
    EXPECT_EQ(said, "");
  }
}

TEST(Dispatch, WhatItOffersAnswersInEveryFormat) {
  const std::vector<kva::Context> contexts = available_contexts(2, KVA_BACKEND_CPU);
  for (const kva_format format : kva::formats()) {
    for (const auto& [heads, queries] : {std::pair{1, 1}, {2, 1}, {7, 1}, {2, 9}}) {
      Case spec{
          .heads = heads, .queries = queries, .keys = 150, .k_format = format, .v_format = format};
      // Its subnormals are widened as those of f16, which qemu 7.2 flushes and no processor does.
      if (format == KVA_FORMAT_F8_E4M3) spec.data = Data::away_from_zero;
      expect_conformance(spec, contexts);
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
