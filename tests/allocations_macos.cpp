// A program's own malloc would not reach libraries here, so this uses the allocator's hook for
// logging.
#include <atomic>

#include "allocations.h"

// libSystem exports it, but no header declares it.
extern "C" void (*malloc_logger)(uint32_t type, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
                                 uint32_t);

int64_t kvattn::testing::allocations() {
  constexpr uint32_t kAllocates = 2;
  static std::atomic<int64_t> count;
  malloc_logger = [](uint32_t type, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uint32_t) {
    if ((type & kAllocates) != 0) ++count;
  };
  return count;
}
