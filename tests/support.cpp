#include "support.h"

#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <numbers>

#include "runner.h"

namespace kvattn::testing {
namespace {

Targets kind_of(const kva_target_info& target) {
  if (target.backend == KVA_BACKEND_CPU) return kCpu;
  return target.backend == KVA_BACKEND_REFERENCE ? kReference : kGpus;
}

}  // namespace

void OnEachTarget::SetUp() {
  if (GetParam().unavailable != nullptr) GTEST_SKIP() << GetParam().unavailable;
  context_.emplace(options(2));
}

void OnEachTarget::TearDown() {
  if (context_) {
    EXPECT_EQ(context_->info().disabled_kernels, 0);
  }
}

kva_context_options OnEachTarget::options(int threads) { return options_for(GetParam(), threads); }

bool is_sampled(int index, const char* stride_variable) {
  const char* stride = std::getenv(stride_variable);
  if (stride == nullptr || std::getenv("KVATTN_EVERY_CASE") != nullptr) return true;
  // Cases come in cycles, such as decode, draft and prefill. Steps of the golden ratio keep time
  // with none of them.
  return std::fmod(index * std::numbers::phi, 1) * std::stoi(stride) < 1;
}

bool OnEachTarget::takes_next_case(const char* stride_variable) {
  return kind_of(GetParam()) != kGpus || is_sampled(cases_++, stride_variable);
}

void OnEachTarget::expect_within_bound(kva_attention attention, Data data) const {
  const Answer expected = solve(reference(), attention);
  for (const kva_precision precision : {KVA_PRECISION_DEFAULT, KVA_PRECISION_EXACT}) {
    // This variant has one kernel for both, and is slow to emulate. Exact has the tighter bound.
    if (precision == KVA_PRECISION_DEFAULT && GetParam().variant == std::string_view("tiled"))
      continue;
    attention.precision = precision;
    const Errors errors = compare(solve(context(), attention), expected);
    EXPECT_LE(errors.share_of(error_bound(attention, data)), 1)
        << "K in " << kva::describe(attention.k.format).name << ", " << attention.q.tokens
        << " queries, precision " << precision << ": mean " << errors.mean << ", worst "
        << errors.worst << ", log-sum-exp " << errors.log_sum_exp;
    note_judged(context(), context().plan(DeviceCopies(context()).of(attention)).kernel);
  }
}

std::vector<Verdict> expect_conformance(const Case& spec, std::span<const kva::Context> contexts,
                                        const std::vector<kva_precision>& precisions) {
  std::vector<Verdict> verdicts = judge(spec, contexts, precisions);
  for (const Verdict& verdict : verdicts) {
    EXPECT_LE(verdict.share_of_bound, 1)
        << verdict.kernel << ": " << describe(spec) << ": mean " << verdict.errors.mean
        << ", worst " << verdict.errors.worst;
    note_judged(contexts[verdict.context], verdict.kernel);
  }
  return verdicts;
}

std::optional<int> chosen_device() {
  const char* number = std::getenv("KVATTN_DEVICE");
  return number == nullptr ? std::nullopt : std::optional(std::stoi(number));
}

std::vector<kva_target_info> targets_to_test(unsigned kinds) {
  static const std::vector<kva_target_info> all = targets_on(chosen_device());
  std::vector<kva_target_info> targets = all;
  std::erase_if(targets,
                [&](const kva_target_info& target) { return (kinds & kind_of(target)) == 0; });
  return targets;
}

std::string name_of(const kva_target_info& target) {
  const char* vendor = target.backend == KVA_BACKEND_CUDA     ? "cuda_"
                       : target.backend == KVA_BACKEND_HIP    ? "hip_"
                       : target.backend == KVA_BACKEND_VULKAN ? "vulkan_"
                       : target.backend == KVA_BACKEND_METAL  ? "metal_"
                                                              : "";
  return std::string(vendor) + target.variant;
}

std::vector<Case> on_every_path(Case spec) {
  std::vector<Case> cases;
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_Q8_0, KVA_FORMAT_Q4_1}) {
    for (const int queries : {1, 3, 19}) {
      spec.k_format = spec.v_format = format;
      spec.queries = queries;
      cases.push_back(spec);
    }
  }
  return cases;
}

void fill_with(const kva_tensor& tensor, float value) {
  fill(tensor, [=](const Index& /*at*/) { return value; });
}

void expect_refusal(const std::function<void()>& call, const std::string& message,
                    kva_status status) {
  EXPECT_THAT(call, ::testing::Throws<kva::Error>(
                        ::testing::AllOf(::testing::Property(&kva::Error::what, HasSubstr(message)),
                                         ::testing::Property(&kva::Error::status, status))));
}

bool holds_in_a_child(const std::function<::testing::AssertionResult()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

::testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size())
    return ::testing::AssertionFailure() << a.size() << " values against " << b.size();
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::bit_cast<uint32_t>(a[i]) == std::bit_cast<uint32_t>(b[i])) continue;
    return ::testing::AssertionFailure() << "value " << i << " is " << a[i] << " against " << b[i];
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult same_bits(const Answer& a, const Answer& b) {
  const ::testing::AssertionResult outputs = same_bits(a.output, b.output);
  return outputs ? same_bits(a.log_sum_exp, b.log_sum_exp) : outputs;
}

}  // namespace kvattn::testing
