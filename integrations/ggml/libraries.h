#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvattn::ggml {

// The paths of this process's libraries whose file names start so, in the order of their loading.
std::vector<std::string> loaded_libraries(std::string_view prefix);

}  // namespace kvattn::ggml
