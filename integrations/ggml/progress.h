// How the plug-in tells `kvattn run` how far it got: it appends lines to the file that a variable
// names, each of them once.
#pragma once

#include <string_view>

namespace kvattn::ggml::progress {

inline constexpr const char* kFileVariable = "KVATTN_PROGRESS_FILE";
// The other way: set to 1, it has the plug-in take attention on GPUs too.
inline constexpr const char* kGpuVariable = "KVATTN_GPU";

inline constexpr std::string_view kWrapped = "wrapped a backend";
inline constexpr std::string_view kSawGraph = "saw a graph";
inline constexpr std::string_view kAttended = "attended";
inline constexpr std::string_view kAttendedOnGpu = "attended on a GPU";
inline constexpr std::string_view kDeclined = "declined ";  // then what, and why

}  // namespace kvattn::ggml::progress
