// The Metal kernels as the emulator runs them.
#pragma once

#include "../group.h"
#include "backends/metal/driver.h"
#include "core/integers.h"

namespace kvattn::emulator {

// Its `run` is null if there is no such function.
Kernel metal_kernel(std::string_view function);

// For the dispatch that runs next. Addresses that it has not declared break a rule.
struct Declared {
  Range addresses;
  bool is_writable;
};
void begin_metal_dispatch(std::span<const int32_t> constants, std::vector<Declared> buffers);

}  // namespace kvattn::emulator
