#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "cli/system.h"

#ifndef SYS_pidfd_open  // the headers may be older than the kernel, as in manylinux
#define SYS_pidfd_open 434
#endif

namespace kvattn::cli {
namespace {

std::array<cpu_set_t, 8> first_processors;  // room for the 8,192 that Linux allows
bool knows_first_processors = false;

void note_processors() {
  knows_first_processors =
      sched_getaffinity(0, sizeof first_processors, first_processors.data()) == 0;
}

// The loader calls it ahead of every library's constructors.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kBeforeLibraries)() = note_processors;

}  // namespace

const Preloading kPreloading{"LD_PRELOAD", "libggml-kvattn.so", "libkvattn-interpose.so",
                             "be linked statically"};

std::filesystem::path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

void restore_processors() {
  if (knows_first_processors)
    sched_setaffinity(0, sizeof first_processors, first_processors.data());
}

bool adopts_orphans() {
  int is_subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  return getpid() == 1 || is_subreaper != 0;
}

int watch_process(pid_t process) { return static_cast<int>(syscall(SYS_pidfd_open, process, 0)); }

}  // namespace kvattn::cli
