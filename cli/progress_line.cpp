#include "cli/progress_line.h"

#include <unistd.h>

#include <cstdio>

namespace kvattn::cli {
namespace {
constexpr const char* kClearLine = "\r\x1b[K";
}

ProgressLine::ProgressLine() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (is_terminal_) std::fputs(kClearLine, stderr);
}

void ProgressLine::show(const std::string& text) {
  const auto now = std::chrono::steady_clock::now();
  if (is_terminal_) {
    std::fprintf(stderr, "%s%s", kClearLine, text.c_str());
  } else if (now - shown_ > std::chrono::seconds(5)) {
    std::fprintf(stderr, "%s\n", text.c_str());
    shown_ = now;
  }
}

}  // namespace kvattn::cli
