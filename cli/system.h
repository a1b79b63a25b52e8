// What `kvattn run` needs of the operating system, in system_linux.cpp and system_macos.cpp.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>

namespace kvattn::cli {

struct Preloading {
  const char* variable;
  const char* library;
  const char* obstacles;  // what may keep it from reaching a program's ggml
};
extern const Preloading kPreloading;

std::filesystem::path own_executable();

// Has this process killed when its parent ends. It holds across exec.
void end_with_parent(pid_t parent);

struct Signal {
  int number;  // below 1 if the wait was interrupted
  bool from_terminal;
};
// The signals must be blocked.
Signal wait_for_signal(const sigset_t& awaited);

}  // namespace kvattn::cli
