#pragma once

#include <chrono>
#include <string>

namespace kvattn::cli {

// Progress on standard error: one line that is redrawn on a terminal, and elsewhere a new line
// every few seconds.
class ProgressLine {
 public:
  ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void show(const std::string& text);

 private:
  bool is_terminal_;
  std::chrono::steady_clock::time_point shown_ = std::chrono::steady_clock::now();
};

}  // namespace kvattn::cli
