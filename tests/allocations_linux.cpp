// Counts every allocation in the process, by standing in for glibc's allocator.
#include <kvattn/kvattn.h>

#include <atomic>

#include "allocations.h"

namespace {
std::atomic<int64_t> count_so_far;

void* counted(void* memory) {
  ++count_so_far;
  return memory;
}
}  // namespace

// NOLINTBEGIN(clang-diagnostic-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

KVA_API void* malloc(size_t bytes) noexcept { return counted(__libc_malloc(bytes)); }
KVA_API void* calloc(size_t count, size_t bytes) noexcept {
  return counted(__libc_calloc(count, bytes));
}
KVA_API void* realloc(void* memory, size_t bytes) noexcept {
  return counted(__libc_realloc(memory, bytes));
}
KVA_API void* memalign(size_t alignment, size_t bytes) noexcept {
  return counted(__libc_memalign(alignment, bytes));
}
KVA_API void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return memalign(alignment, bytes);
}
}
// NOLINTEND(clang-diagnostic-reserved-identifier,readability-inconsistent-declaration-parameter-name)

int64_t kvattn::testing::allocations() { return count_so_far; }
