// How many processors' worth of time Linux's control groups allow this process.
#pragma once

#include <string>

namespace kvattn::cpu {

// Rounded up; INT_MAX if there is no limit. `root` comes before /proc and /sys.
int processor_quota(const std::string& root);

// As it was at the first call.
int own_processor_quota();

}  // namespace kvattn::cpu
