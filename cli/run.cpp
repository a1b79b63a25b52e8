// Starts a program with the plug-in preloaded, and stays only to pass on signals and the exit
// status, and to explain a plug-in that was never used.
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "cli/commands.h"
#include "cli/system.h"
#include "integrations/ggml/progress.h"

namespace kvattn::cli {
namespace {

namespace fs = std::filesystem;
namespace progress = ggml::progress;

constexpr std::array kForwardedSignals{SIGHUP,  SIGINT,  SIGQUIT, SIGTERM,
                                       SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH};

[[noreturn]] void fail_with_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    std::string name = fs::absolute(fs::temp_directory_path() / "kvattn-XXXXXX");
    if (mkdtemp(name.data()) == nullptr) fail_with_errno("cannot create " + name);
    path = name;
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

// Where it is installed, or else where it is built.
fs::path find_plugin() {
  fs::path plugin;
  for (const char* directory : {KVATTN_BIN_TO_LIB, "../lib"}) {
    plugin = (own_executable().parent_path() / directory / kPreloading.library).lexically_normal();
    if (fs::exists(plugin)) return plugin;
  }
  throw std::runtime_error(fmt::format("the plug-in is missing: {}", plugin.string()));
}

std::string preload_list(const fs::path& scratch) {
  fs::path plugin = find_plugin();
  // The loader cuts its list at these characters or expands them, and has no way to quote them.
  const auto is_plain = [](const fs::path& path) {
    return path.string().find_first_of(" :$") == std::string::npos;
  };
  if (!is_plain(plugin)) {
    if (!is_plain(scratch))
      throw std::runtime_error("set TMPDIR to a path without spaces, colons or dollar signs");
    fs::create_symlink(plugin, scratch / kPreloading.library);
    plugin = scratch / kPreloading.library;
  }
  const char* others = std::getenv(kPreloading.variable);
  return others == nullptr || *others == '\0' ? plugin.string()
                                              : fmt::format("{}:{}", others, plugin.string());
}

[[noreturn]] void become(const std::vector<std::string>& command, const fs::path& progress_file) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  std::fprintf(stderr, "kvattn: cannot run %s: %s\n", arguments[0], std::strerror(error));
  unlink(progress_file.c_str());  // there is nothing more to explain
  _exit(error == ENOENT ? 127 : 126);
}

// Returns the status from waitpid.
int supervise(const std::vector<std::string>& command, const fs::path& progress_file) {
  sigset_t awaited;
  sigset_t original;
  sigemptyset(&awaited);
  for (const int number : kForwardedSignals) sigaddset(&awaited, number);
  sigaddset(&awaited, SIGCHLD);
  std::signal(SIGCHLD, [](int) {});  // with no handler, macOS drops it even while it is blocked
  sigprocmask(SIG_BLOCK, &awaited, &original);

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail_with_errno("cannot start " + command[0]);
  if (child == 0) {
    end_with_parent(parent);  // SIGKILL is the one signal that cannot be passed on
    if (getppid() != parent) _exit(1);
    sigprocmask(SIG_SETMASK, &original, nullptr);
    become(command, progress_file);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const Signal received = wait_for_signal(awaited);
    if (received.number < 1 || received.number == SIGCHLD) continue;
    // A terminal sends its keys to the program too, and llama.cpp quits at once on a second Ctrl-C.
    if (!received.from_terminal) kill(child, received.number);
  }
  return status;
}

// Empty if the plug-in was used.
std::string why_unused(std::istream& report, const std::string& program, bool gpu) {
  std::vector<std::string> lines;
  for (std::string line; std::getline(report, line);) lines.push_back(line);
  const auto find = [&](std::string_view start) {
    return std::ranges::find_if(lines,
                                [&](const std::string& line) { return line.starts_with(start); });
  };
  if (find(gpu ? progress::kAttendedOnGpu : progress::kAttended) != lines.end()) return "";
  if (const auto declined = find(progress::kDeclined); declined != lines.end())
    return "it " + *declined;
  if (find(progress::kAttended) != lines.end())
    return "attention ran on the CPU alone. Either " + program +
           " has no CUDA, ROCm or Metal device, or no layer is on it (see -ngl)";
  if (find(progress::kSawGraph) != lines.end()) {
    std::string off = "flash attention is off (pass -fa on, or -fa 1 to llama-bench)";
    if (gpu) return off;
    return "no flash attention ran on the CPU. Either " + off +
           ", or the model's layers are all on a GPU (see -ngl, and kvattn run --gpu)";
  }
  if (find(progress::kWrapped) != lines.end()) return program + " ended before it ran a model";
  return program + " never created a ggml backend. It may have ended before loading a model, " +
         kPreloading.obstacles + ", or not be a llama.cpp program";
}

int run_and_explain(const std::vector<std::string>& command, bool gpu) {
  const TemporaryDirectory scratch;
  const fs::path progress_file = scratch.path / "progress";
  if (!std::ofstream(progress_file)) fail_with_errno("cannot create " + progress_file.string());
  setenv(kPreloading.variable, preload_list(scratch.path).c_str(), 1);
  setenv(progress::kFileVariable, progress_file.c_str(), 1);
  if (gpu) setenv(progress::kGpuVariable, "1", 1);
  const int status = supervise(command, progress_file);
  if (std::ifstream report(progress_file); report) {
    const std::string reason = why_unused(report, command[0], gpu);
    if (!reason.empty())
      fmt::print(stderr, "kvattn: the plug-in was not used{}: {}.\n", gpu ? " on a GPU" : "",
                 reason);
  }
  return status;
}

}  // namespace

int run(const std::vector<std::string>& command, bool gpu) {
  if (command.empty())
    throw std::runtime_error(
        "run needs a program, as in: kvattn run -- llama-server -m model.gguf");
  const int status = run_and_explain(command, gpu);
  if (WIFEXITED(status)) return WEXITSTATUS(status);

  // End as the program did, but leave no core file in place of its own.
  const int number = WTERMSIG(status);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(number, SIG_DFL);
  std::raise(number);
  sigset_t fatal;
  sigemptyset(&fatal);
  sigaddset(&fatal, number);
  sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
  return 128 + number;
}

}  // namespace kvattn::cli
