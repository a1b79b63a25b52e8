#pragma once

#include <string>
#include <string_view>

namespace kvattn {

// Ends the reason why a backend is unavailable, if another build would have it. The command knows
// such a backend by this.
inline constexpr std::string_view kSeeInfo = "; `kvattn info` says how to get it";

inline std::string left_out(std::string_view what) {
  return std::string("this build has no ").append(what).append(kSeeInfo);
}

}  // namespace kvattn
