#include "ollama.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "common/libraries.h"
#include "host.h"
#include "wrap.h"

namespace kvattn::ggml {
namespace {

[[gnu::constructor]] void ask_ollama_to_load_us() {
  Dl_info place{};
  if (is_in_ollama() && dladdr(reinterpret_cast<void*>(ask_ollama_to_load_us), &place) != 0)
    setenv("GGML_BACKEND_PATH", place.dli_fname, 0);
}

}  // namespace

bool is_in_ollama() {
#ifdef __linux__
  return std::string_view(program_invocation_short_name).starts_with("ollama");
#else
  return false;  // on macOS, its CPU backend is linked in too
#endif
}

Registry* wrap_ollama() {
  // Ollama asks once for each folder of backends, and the CPU's may come later.
  if (loaded_libraries("libggml-cpu").empty()) return nullptr;
  const auto cpu_registry =
      reinterpret_cast<Registry* (*)()>(find_cpu_backend_function("ggml_backend_cpu_reg"));
  if (cpu_registry == nullptr) return nullptr;
  Registry* cpu = cpu_registry();
  static Registry empty{.api_version = cpu->api_version,
                        .name = [](Registry*) { return "kvattn"; },
                        .device_count = [](Registry*) -> size_t { return 0; }};
  return kvattn_wrap_cpu_device(cpu->device(cpu, 0)) ? &empty : nullptr;
}

}  // namespace kvattn::ggml
