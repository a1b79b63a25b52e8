#include "runner.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <set>
#include <sstream>

#include "support.h"

namespace kvattn::testing {
namespace {

constexpr int kSkipStatus = 77;

using Names = std::set<std::string>;

Names& judged_kernels() {
  static Names names;
  return names;
}

struct Demands {
  size_t tests = 1;
  Names kernels;
  std::string set;
};

Demands demands_in(std::span<char*> arguments) {
  Demands demands;
  for (const std::string argument : arguments) {
    const std::string value = argument.substr(argument.find('=') + 1);
    if (argument.starts_with("--tests=")) {
      demands.tests = std::stoul(value);
    } else if (argument.starts_with("--kernel=")) {
      demands.kernels.insert(value);
    } else if (argument.starts_with("--if-set=")) {
      demands.set = value;
    } else {
      throw std::invalid_argument("unknown argument " + argument);
    }
  }
  return demands;
}

Names passed_tests() {
  Names names;
  const ::testing::UnitTest& all = *::testing::UnitTest::GetInstance();
  for (int i = 0; i < all.total_test_suite_count(); ++i) {
    const ::testing::TestSuite& suite = *all.GetTestSuite(i);
    for (int j = 0; j < suite.total_test_count(); ++j) {
      const ::testing::TestInfo& test = *suite.GetTestInfo(j);
      if (test.should_run() && test.result()->Passed())
        names.insert(fmt::format("{}.{}", suite.name(), test.name()));
    }
  }
  return names;
}

// Those before the '-', which begins the exclusions.
Names patterns_of_filter() {
  const std::string filter = GTEST_FLAG_GET(filter);
  std::istringstream wanted(filter.substr(0, filter.find('-')));
  Names patterns;
  for (std::string pattern; std::getline(wanted, pattern, ':');) patterns.insert(pattern);
  return patterns;
}

std::vector<std::string> shortfalls(const Demands& demands) {
  std::vector<std::string> found;
  const auto match = [&](const Names& patterns, const Names& names, const char* what) {
    for (const std::string& pattern : patterns) {
      const auto fits = [&](const auto& name) {
        return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
      };
      if (std::ranges::none_of(names, fits))
        found.push_back(fmt::format("no {} matches '{}'", what, pattern));
    }
  };
  const Names passed = passed_tests();
  if (passed.size() < demands.tests)
    found.push_back(fmt::format("{} tests passed, and {} must", passed.size(), demands.tests));
  match(patterns_of_filter(), passed, "test that passed");
  match(demands.kernels, judged_kernels(), "kernel that was judged");
  return found;
}

}  // namespace

void note_judged(const kva::Context& context, const std::string& kernel) {
  judged_kernels().insert(kernel + " on " + context.info().device_name);
}

int run_tests(int argc, char** argv) try {
  const std::span arguments(argv + 1, argc - 1);
  const Demands demands = demands_in(arguments);
  for (const kva_target_info& target : targets_to_test(kCpu)) {
    if (target.variant != demands.set || target.unavailable == nullptr) continue;
    fmt::print("Skipped, since {}\n", target.unavailable);
    return kSkipStatus;
  }
  const int status = RUN_ALL_TESTS();
  if (GTEST_FLAG_GET(list_tests)) return status;
  const std::vector<std::string> missing = shortfalls(demands);
  for (const std::string& line : missing) fmt::print("This run tested too little: {}\n", line);
  return missing.empty() ? status : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}

}  // namespace kvattn::testing
