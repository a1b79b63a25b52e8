#pragma once

#include <string>

namespace kvattn::cpu {

// The Feature bits that both the processor and the operating system support.
unsigned processor_features();
std::string processor_name();

}  // namespace kvattn::cpu
