#pragma once

#include <string>

namespace kvattn::cpu {

enum Feature : unsigned {
  kAvx2 = 1,
  kAvxVnni = 2,
  kAvx512 = 4,
  kAvx512Vnni = 8,
  kDotProd = 16,
  kI8mm = 32,
};

// The Feature bits that both the processor and the operating system support.
unsigned processor_features();
std::string processor_name();

}  // namespace kvattn::cpu
