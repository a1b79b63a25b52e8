// What the dynamic loader has loaded, for the library and the plug-in alike.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#endif

namespace kvattn {

// The paths of this process's libraries whose file names start so, in the order of their loading.
inline std::vector<std::string> loaded_libraries(std::string_view prefix) {
  std::vector<std::string> paths;
  auto consider = [&](std::string_view path) {
    if (path.substr(path.rfind('/') + 1).starts_with(prefix)) paths.emplace_back(path);
  };
#ifdef __APPLE__
  for (uint32_t i = 0; const char* path = _dyld_get_image_name(i); ++i) consider(path);
#else
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* erased) {
        (*static_cast<decltype(consider)*>(erased))(library->dlpi_name);
        return 0;
      },
      &consider);
#endif
  return paths;
}

}  // namespace kvattn
