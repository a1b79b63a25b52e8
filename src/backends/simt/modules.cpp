#include "backends/simt/modules.h"

#include <dlfcn.h>

#include <filesystem>

#include "common/left_out.h"

namespace kvattn::simt {

// A module lies beside whatever this code is linked into: the library, the plug-in or a program.
Driver* load_driver(const char* vendor, std::string& why) {
  namespace fs = std::filesystem;
  Dl_info self{};
  std::error_code ignored;
  dladdr(reinterpret_cast<void*>(&load_driver), &self);
  fs::path binary = fs::canonical(self.dli_fname != nullptr ? self.dli_fname : "", ignored);
  // glibc names a program as it was typed; dyld always gives a path.
  if (binary.empty()) binary = fs::canonical("/proc/self/exe", ignored);
  const fs::path path = binary.parent_path() / (std::string("libkvattn-") + vendor + ".so");
  if (binary.empty() || !fs::exists(path, ignored)) {
    why = "there is no " + path.string() + KVATTN_SEE_INFO;
    return nullptr;
  }
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    why = dlerror();
    return nullptr;
  }
  const auto entry = reinterpret_cast<ModuleEntry>(dlsym(module, kModuleEntry));
  Driver* driver = entry == nullptr ? nullptr : entry(module_stamp());
  if (driver == nullptr) why = path.string() + " is from another build of kvattn";
  return driver;
}

}  // namespace kvattn::simt
