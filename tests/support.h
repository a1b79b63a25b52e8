#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <optional>

#include "harness/accuracy.h"

namespace kvattn::testing {

using namespace harness;
using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;

// A fixture for tests that every target must pass. It skips those that cannot run here.
class OnEachTarget : public ::testing::TestWithParam<kva_target_info> {
 protected:
  void SetUp() override;
  [[nodiscard]] static kva_context_options options(int threads);
  [[nodiscard]] const kva::Context& context() const { return *context_; }

  // Compares both precisions with the reference.
  void expect_within_bound(kva_attention attention, Data data = Data::normal) const;

 private:
  std::optional<kva::Context> context_;
};

std::vector<kva_target_info> targets_to_test(bool with_reference);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define KVATTN_TEST_SUITE(Name, with_reference)                                          \
  class Name : public OnEachTarget {};                                                   \
  INSTANTIATE_TEST_SUITE_P(, Name, ::testing::ValuesIn(targets_to_test(with_reference)), \
                           [](const auto& target) { return std::string(target.param.variant); })
// NOLINTEND(bugprone-macro-parentheses)

// The case for one query, a few and many, each with a float, a byte and a narrow format.
std::vector<Case> on_every_path(Case spec);

void fill_with(const kva_tensor& tensor, float value);

::testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b);
::testing::AssertionResult same_bits(const Answer& a, const Answer& b);

}  // namespace kvattn::testing
