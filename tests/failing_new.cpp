#include "failing_new.h"

#include <kvattn/kvattn.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace kvattn::testing {
namespace {

std::atomic<int64_t> allocations_left = INT64_MAX;
std::atomic<bool> lasts, struck;

void* try_allocate(size_t bytes, std::align_val_t alignment = {}) noexcept {
  if (const int64_t left = allocations_left--; left == 0 || (left < 0 && lasts)) {
    struck = true;
    return nullptr;
  }
  void* memory = nullptr;
  const size_t step = std::max(static_cast<size_t>(alignment), alignof(std::max_align_t));
  return posix_memalign(&memory, step, std::max<size_t>(bytes, 1)) == 0 ? memory : nullptr;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

}  // namespace

Shortage::Shortage(int64_t number, bool is_lasting) {
  lasts = is_lasting;
  struck = false;
  allocations_left = number;
}

Shortage::~Shortage() { allocations_left = INT64_MAX; }

bool Shortage::has_struck() { return struck; }

}  // namespace kvattn::testing

using kvattn::testing::or_throw;
using kvattn::testing::try_allocate;
using std::align_val_t;
using std::nothrow_t;

// NOLINTBEGIN(readability-named-parameter,readability-inconsistent-declaration-parameter-name)
KVA_API void* operator new(size_t bytes) { return or_throw(try_allocate(bytes)); }
KVA_API void* operator new(size_t bytes, const nothrow_t&) noexcept { return try_allocate(bytes); }
KVA_API void* operator new(size_t bytes, align_val_t step) {
  return or_throw(try_allocate(bytes, step));
}
KVA_API void* operator new(size_t bytes, align_val_t step, const nothrow_t&) noexcept {
  return try_allocate(bytes, step);
}
KVA_API void operator delete(void* memory) noexcept { std::free(memory); }
KVA_API void operator delete(void* memory, size_t) noexcept { std::free(memory); }
KVA_API void operator delete(void* memory, align_val_t) noexcept { std::free(memory); }
KVA_API void operator delete(void* memory, size_t, align_val_t) noexcept { std::free(memory); }
// NOLINTEND(readability-named-parameter,readability-inconsistent-declaration-parameter-name)
