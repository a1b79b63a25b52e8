// Counts every allocation in the process, by standing in for glibc's allocator.
#include <atomic>

#include "support.h"

namespace {
std::atomic<int64_t> allocations;

void* counted(void* memory) {
  ++allocations;
  return memory;
}
}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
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
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Allocation, kCpu);

TEST_P(Allocation, StopsOncePreparedHoweverTheContextGrows) {
  for (const Case& spec : on_every_path({.kv_heads = 2,
                          .keys = 131072,
                          .key_size = 32,
                          .value_size = 32,
                          .window = KVA_WINDOW_CAUSAL})) {
    Operands operands(spec, Operands::Contents::zero_cache);
    const kva::Context fresh(options(2));
    kva_attention& attention = operands.attention;
    attention.k.tokens = attention.v.tokens = 512;
    const int64_t cold = allocations;
    fresh.prepare(attention);
    const int64_t warm = allocations;
    ASSERT_GT(warm, cold) << "the counter does not see the library's allocations";
    for (int64_t keys = 512; keys <= spec.keys; keys *= 2) {
      attention.k.tokens = attention.v.tokens = keys;
      fresh.attend(attention);
    }
    EXPECT_EQ(allocations, warm) << describe(spec);
    EXPECT_EQ(fresh.info().workspace_bytes, fresh.plan(attention).workspace_bytes);
  }
}

}  // namespace
}  // namespace kvattn::testing
