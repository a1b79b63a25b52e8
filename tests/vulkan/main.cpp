// Any complaint of the validation layer fails the test that drew it.
#include "../runner.h"
#include "fixture.h"

namespace kvattn::testing {
namespace {

// Pipelines last as long as some context does, so this saves the common suites from rebuilding
// them.
class KeepPipelines : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    if (test.value_param() == nullptr) return context_.reset();
    if (!context_) context_.emplace(vulkan_options());
  }
  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override { context_.reset(); }

  std::optional<kva::Context> context_;
};

class Complaints : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& test) override {
    EXPECT_EQ(kvattn_shim.complaints.exchange(0), 0) << "from the validation layer or the shim";
    // A test that skips for want of a driver would pass unseen.
    if (test.result()->Skipped()) ADD_FAILURE() << "it was skipped";
  }
};

}  // namespace
}  // namespace kvattn::testing

int main(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  ::testing::UnitTest& tests = *::testing::UnitTest::GetInstance();
  tests.listeners().Append(new kvattn::testing::KeepPipelines);
  tests.listeners().Append(new kvattn::testing::Complaints);
  return kvattn::testing::run_tests(argc, argv);
}
