#include "backends/cpu/quota.h"

#include <climits>
#include <fstream>

#include "core/integers.h"

namespace kvattn::cpu {
namespace {

// In microseconds for each period. No limit is "max" in version 2, and -1 in version 1.
int64_t quota_of_group(const std::string& directory) {
  int64_t time = 0;
  int64_t period = 0;
  if (!(std::ifstream(directory + "/cpu.max") >> time >> period)) {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> time;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? ceil_div(time, period) : INT_MAX;
}

}  // namespace

int processor_quota(const std::string& root) {
  int64_t least = INT_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is number:controllers:path, and version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // Every group above limits it too. A container may see its own group as the topmost.
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      least = std::min(least, quota_of_group(mount + path));
    }
  }
  return static_cast<int>(least);
}

int own_processor_quota() {
  static const int quota = processor_quota("");
  return quota;
}

}  // namespace kvattn::cpu
