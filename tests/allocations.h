#pragma once

#include <cstdint>

namespace kvattn::testing {

// How many times any thread of this process has called the C allocator.
int64_t allocations();

}  // namespace kvattn::testing
