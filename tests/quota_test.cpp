// A container's share of the processors, read from made-up trees of control groups.
#include "backends/cpu/quota.h"

#include <climits>
#include <filesystem>
#include <fstream>
#include <map>

#include "support.h"

namespace kvattn::testing {
namespace {

int quota_with(const char* groups, std::map<std::string, const char*> files) {
  std::string root = ::testing::TempDir() + "kvattn-XXXXXX";
  EXPECT_NE(mkdtemp(root.data()), nullptr);
  files["../../../proc/self/cgroup"] = groups;
  for (const auto& [name, text] : files) {
    const auto path = (std::filesystem::path(root) / "sys/fs/cgroup" / name).lexically_normal();
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const int quota = cpu::processor_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(Quota, IsRoundedUpToWholeProcessors) {
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "200000 100000\n"}}), 2);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "250000 100000\n"}}), 3);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "1000 100000\n"}}), 1);
}

TEST(Quota, IsTheLeastOfTheGroupsAbove) {
  EXPECT_EQ(quota_with("0::/pods/a:b/c\n", {{"pods/cpu.max", "800000 100000\n"},
                                            {"pods/a:b/cpu.max", "300000 100000\n"},
                                            {"pods/a:b/c/cpu.max", "max 100000\n"},
                                            {"pods/other/cpu.max", "100000 100000\n"}}),
            3);
}

TEST(Quota, IsFoundInVersion1ThoughTheContainerSeesOnlyItsOwnGroup) {
  EXPECT_EQ(quota_with("5:cpuset:/small\n4:cpu,cpuacct:/docker/1234\n0::/\n",
                       {{"cpu/cpu.cfs_quota_us", "200000\n"},
                        {"cpu/cpu.cfs_period_us", "50000\n"},
                        {"cpu/small/cpu.cfs_quota_us", "50000\n"},
                        {"cpu/small/cpu.cfs_period_us", "50000\n"}}),
            4);
}

TEST(Quota, MayBeAbsent) {
  EXPECT_EQ(quota_with("", {}), INT_MAX);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "max 100000\n"}}), INT_MAX);
  EXPECT_EQ(quota_with("1:cpu:/\n",
                       {{"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}),
            INT_MAX);
}

}  // namespace
}  // namespace kvattn::testing
