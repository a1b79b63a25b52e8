#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <optional>

#include "harness/conformance.h"
#include "harness/targets.h"

namespace kvattn::testing {

using namespace harness;
using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;

// Under emulation, the variable says to take one case in so many.
bool is_sampled(int index, const char* stride_variable = "KVATTN_CASE_STRIDE");

// A fixture for tests that every target must pass. It skips those that cannot run here.
class OnEachTarget : public ::testing::TestWithParam<kva_target_info> {
 protected:
  void SetUp() override;
  void TearDown() override;
  [[nodiscard]] static kva_context_options options(int threads);
  [[nodiscard]] const kva::Context& context() const { return *context_; }

  // For cases that are slow on a software GPU. The variable thins them out there.
  [[nodiscard]] bool takes_next_case(const char* stride_variable = "KVATTN_CASE_STRIDE");

  // Compares both precisions with the reference.
  void expect_within_bound(kva_attention attention, Data data = Data::normal) const;

 private:
  std::optional<kva::Context> context_;
  int cases_ = 0;
};

// From KVATTN_DEVICE.
std::optional<int> chosen_device();

enum Targets : unsigned { kCpu = 1, kGpus = 2, kReference = 4 };
std::vector<kva_target_info> targets_to_test(unsigned kinds);
// Such as "avx2" or "hip_mfma".
std::string name_of(const kva_target_info& target);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define KVATTN_TEST_SUITE(Name, kinds)                                          \
  class Name : public OnEachTarget {};                                          \
  INSTANTIATE_TEST_SUITE_P(, Name, ::testing::ValuesIn(targets_to_test(kinds)), \
                           [](const auto& target) { return name_of(target.param); })
// NOLINTEND(bugprone-macro-parentheses)

// Compares each context's answers with the reference, and returns the verdicts.
std::vector<Verdict> expect_conformance(const Case& spec, std::span<const kva::Context> contexts,
                                        const std::vector<kva_precision>& precisions = {
                                            KVA_PRECISION_DEFAULT, KVA_PRECISION_EXACT});

// The case for one query, a few and many, each with a float, a byte and a narrow format.
std::vector<Case> on_every_path(Case spec);

void fill_with(const kva_tensor& tensor, float value);

void expect_refusal(const std::function<void()>& call, const std::string& message,
                    kva_status status = KVA_INVALID_ARGUMENT);

// After a fork. A child that hangs is ended, and counts as false.
bool holds_in_a_child(const std::function<::testing::AssertionResult()>& check);

::testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b);
::testing::AssertionResult same_bits(const Answer& a, const Answer& b);

}  // namespace kvattn::testing
