// How far the plug-in got, for explaining a run in which it was never used. Under `kvattn run`,
// each process appends its lines to the file that a variable names, each of them once.
#pragma once

#include <algorithm>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace kvattn::ggml::progress {

inline constexpr const char* kFileVariable = "KVATTN_PROGRESS_FILE";
// The process that `kvattn run` became.
inline constexpr const char* kProcessVariable = "KVATTN_PROGRESS_PID";
// Set to 1, it has the plug-in take attention on GPUs too.
inline constexpr const char* kGpuVariable = "KVATTN_GPU";

inline constexpr std::string_view kWrapped = "wrapped a backend";
inline constexpr std::string_view kSawGraph = "saw a graph";
inline constexpr std::string_view kAttended = "attended";
inline constexpr std::string_view kAttendedOnGpu = "attended on a GPU";
inline constexpr std::string_view kDeclined = "declined ";  // then what, and why

using Lines = std::vector<std::string>;

inline Lines read_lines(std::ifstream file) {
  Lines lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

// Empty if the plug-in was used. `if_no_line` is the reason where it never met a backend.
inline std::string why_unused(const Lines& lines, bool gpu, const std::string& if_no_line) {
  const auto find = [&](std::string_view start) {
    return std::ranges::find_if(lines,
                                [&](const std::string& line) { return line.starts_with(start); });
  };
  const auto because = [&](const std::string& reason) {
    return std::string("the plug-in was not used") + (gpu ? " on a GPU: " : ": ") + reason + ".";
  };
  if (find(gpu ? kAttendedOnGpu : kAttended) != lines.end()) return "";
  if (const auto declined = find(kDeclined); declined != lines.end())
    return because("it " + *declined);
  if (find(kAttended) != lines.end()) {
    return because(
        "attention ran on the CPU alone. Either the program has no CUDA, ROCm or Metal device, or "
        "no layer is on it (see -ngl)");
  }
  if (find(kSawGraph) != lines.end()) {
    const std::string off =
        "flash attention is off (pass -fa on, -fa 1 to llama-bench, or flash_attn=True in Python; "
        "for Ollama, set OLLAMA_FLASH_ATTENTION=1)";
    return because(gpu ? off
                       : "no flash attention ran on the CPU. Either " + off +
                             ", or the model's layers are all on a GPU (see -ngl, and kvattn run "
                             "--gpu)");
  }
  return because(lines.empty() ? if_no_line : "the program ended before it ran a model");
}

}  // namespace kvattn::ggml::progress
