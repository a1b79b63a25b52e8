#include "report.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "common/choice.h"

namespace kvattn::ggml {
namespace {

class SeenLines {
 public:
  bool is_new(std::string_view line) noexcept {
    // Bounded, since a reason may name a tensor's shape, and a long run meets many shapes.
    constexpr size_t kMostLines = 1024;
    try {
      const std::lock_guard lock(lock_);
      return !seen_.contains(line) && seen_.size() < kMostLines && seen_.emplace(line).second;
    } catch (const std::exception&) {
      return false;
    }
  }

  // None if they are in use: a host may exit from a signal handler that has interrupted is_new.
  progress::Lines all() {
    const std::unique_lock lock(lock_, std::try_to_lock);
    if (!lock) return {};
    return {seen_.begin(), seen_.end()};
  }

 private:
  std::mutex lock_;
  std::set<std::string, std::less<>> seen_;
};

// Never destroyed: a host may still compute while the process exits.
SeenLines& said = *new SeenLines;
SeenLines& reported = *new SeenLines;

pid_t explaining_process = 0;

// `kvattn run` would say the same, but only after the process has ended, and so perhaps after the
// shell's prompt. Removing the file keeps it from doing so.
[[gnu::destructor]] void explain() noexcept {
  try {
    const bool was_launched = variable(progress::kProcessVariable) == std::to_string(getpid());
    if (!was_launched && explaining_process != getpid()) return;
    const bool gpu = is_switched_on(progress::kGpuVariable);
    progress::Lines lines = reported.all();
    // A model that was only loaded here may have run in forked children.
    if (lines.empty() || lines == progress::Lines{std::string(progress::kWrapped)}) return;
    if (const char* path = std::getenv(progress::kFileVariable)) {
      if (!was_launched) return;
      lines = progress::read_lines(std::ifstream(path));  // has other processes' too
      if (lines.empty() || unlink(path) != 0) return;
    }
    const std::string reason = progress::why_unused(lines, gpu, "");
    if (!reason.empty()) say(reason);
  } catch (const std::exception&) {
    return;  // a misspelt variable has been named already
  }
}

}  // namespace

void explain_at_exit() noexcept { explaining_process = getpid(); }

void say(std::string_view line) noexcept {
  std::fprintf(stderr, "kvattn: %.*s\n", static_cast<int>(line.size()), line.data());
}

void say_once(std::string_view line) noexcept {
  if (said.is_new(line)) say(line);
}

void report_progress(std::string_view line) noexcept {
  static const char* const path = std::getenv(progress::kFileVariable);
  if (!reported.is_new(line) || path == nullptr) return;
  const int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  dprintf(file, "%.*s\n", static_cast<int>(line.size()), line.data());
  close(file);
}

void report_declined(const char* what, const char* why) noexcept {
  std::array<char, 512> line{};
  std::snprintf(line.data(), line.size(), "%.*s%s, which keeps ggml's own attention: %s",
                static_cast<int>(progress::kDeclined.size()), progress::kDeclined.data(), what,
                why);
  say_once(line.data());
  report_progress(line.data());
}

}  // namespace kvattn::ggml
