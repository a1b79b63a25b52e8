// Where a key's row lies.
#pragma once

#include "backends/simt/kernels/item.h"

namespace kvattn::simt {
namespace {

// One head of K or V in one sequence. Kernels know no other way to a key.
struct CacheHead {
  const Cache& cache;
  const Sequences& sequences;
  int batch;
  const std::byte* data;

  KVATTN_DEVICE CacheHead(const Cache& given, const Sequences& all, const Item& item)
      : cache(given),
        sequences(all),
        batch(item.batch),
        data(given.row(all.block_table.data != nullptr ? 0 : item.batch,
                       item.group / given.groups_per_head, 0)) {}

  [[nodiscard]] KVATTN_DEVICE bool is_contiguous() const {
    return sequences.block_table.data == nullptr;
  }
  // Only if it is contiguous.
  [[nodiscard]] KVATTN_DEVICE const std::byte* in_sequence(unsigned key) const {
    return data + key * cache.token_stride;
  }

  [[nodiscard]] KVATTN_DEVICE const std::byte* locate(int key) const {
    if (is_contiguous()) return in_sequence(key);
    const auto tokens = static_cast<unsigned>(sequences.page_tokens);
    const int64_t entry = int64_t{opaque(batch)} * sequences.table_width + key / tokens;
    return data + cache.offset(load_index(sequences.block_table, entry), 0, key % tokens);
  }
};

}  // namespace
}  // namespace kvattn::simt
