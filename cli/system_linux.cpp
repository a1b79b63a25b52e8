#include <sys/prctl.h>

#include "cli/system.h"

namespace kvattn::cli {

const Preloading kPreloading{"LD_PRELOAD", "libggml-kvattn.so", "be linked statically"};

std::filesystem::path own_executable() { return std::filesystem::read_symlink("/proc/self/exe"); }

void end_with_parent(pid_t /*parent*/) { prctl(PR_SET_PDEATHSIG, SIGKILL); }

Signal wait_for_signal(const sigset_t& awaited) {
  siginfo_t info{};
  const int number = sigwaitinfo(&awaited, &info);
  return {number, info.si_code == SI_KERNEL && number != SIGHUP};
}

}  // namespace kvattn::cli
