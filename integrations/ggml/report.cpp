#include "report.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

namespace kvattn::ggml {
namespace {

class Lines {
 public:
  bool is_new(std::string_view line) noexcept {
    // A reason may name a shape, and a long run meets many.
    constexpr size_t kMostLines = 1024;
    try {
      const std::lock_guard lock(lock_);
      return !seen_.contains(line) && seen_.size() < kMostLines && seen_.emplace(line).second;
    } catch (const std::exception&) {
      return false;
    }
  }

 private:
  std::mutex lock_;
  std::set<std::string, std::less<>> seen_;
};

// Never destroyed: a host may still compute while the process exits.
Lines& said = *new Lines;
Lines& reported = *new Lines;

}  // namespace

void say_once(std::string_view line) noexcept {
  if (said.is_new(line))
    std::fprintf(stderr, "kvattn: %.*s\n", static_cast<int>(line.size()), line.data());
}

void report_progress(std::string_view line) noexcept {
  static const char* const path = std::getenv(progress::kFileVariable);
  if (path == nullptr || !reported.is_new(line)) return;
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
