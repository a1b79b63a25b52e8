#include <fcntl.h>
#include <mach-o/dyld.h>
#include <sys/event.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <string>

#include "cli/system.h"

namespace kvattn::cli {
namespace {

// Returns when either has ended.
bool parent_ends_first(pid_t parent, pid_t child) {
  const int queue = kqueue();
  struct kevent event {};
  for (const pid_t process : {child, parent}) {
    EV_SET(&event, process, EVFILT_PROC, EV_ADD, NOTE_EXIT, 0, nullptr);
    if (kevent(queue, &event, 1, nullptr, 0, nullptr) != 0)
      return process == parent && errno == ESRCH;
  }
  while (kevent(queue, nullptr, 0, &event, 1, nullptr) != 1) {
    if (errno != EINTR) return false;
  }
  return static_cast<pid_t>(event.ident) == parent;
}

bool is_in_foreground() {
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
  if (terminal < 0) return false;
  const pid_t group = tcgetpgrp(terminal);
  close(terminal);
  return group == getpgrp();
}

}  // namespace

const Preloading kPreloading{
    "DYLD_INSERT_LIBRARIES", "libkvattn-interpose.dylib",
    "be linked statically, load ggml only later, be a shell script or a hardened program (for "
    "which macOS drops the plug-in)"};

std::filesystem::path own_executable() {
  uint32_t bytes = 0;
  _NSGetExecutablePath(nullptr, &bytes);
  std::string path(bytes, '\0');
  _NSGetExecutablePath(path.data(), &bytes);
  return std::filesystem::canonical(path.c_str());
}

// The kernel has no such service, so another process watches. It is a grandchild, which a program
// that waits for its own children never meets.
void end_with_parent(pid_t parent) {
  const pid_t self = getpid();
  const pid_t middle = fork();
  if (middle == 0) {
    if (fork() == 0 && parent_ends_first(parent, self)) kill(self, SIGKILL);
    _exit(0);
  }
  if (middle > 0) waitpid(middle, nullptr, 0);
}

// macOS does not mark a terminal's signals, so in the foreground these two are taken for its keys.
Signal wait_for_signal(const sigset_t& awaited) {
  int number = 0;
  if (sigwait(&awaited, &number) != 0) return {};
  return {number, (number == SIGINT || number == SIGQUIT) && is_in_foreground()};
}

}  // namespace kvattn::cli
