// The keys of a call that lists tokens of a kva_cache.
//
// Neighbours in a list may differ in format, rotation and key mean, so no kernel can multiply them
// where they lie. A backend decodes a tile of them at a time to f32, and attends to that.
#pragma once

#include "core/view.h"

namespace kvattn {

// Its values are the decoded row, plus the mean, padded with zeros, and then rotated.
struct StoredRow {
  const Format* format;
  int64_t size;
  const std::byte* data;
  // If not negative, `data` is a block in the backend's PageOrder, and this the row's place in it.
  int64_t place_in_block = -1;
  const std::byte* mean = nullptr;  // `size` values in f16
  int rotation = 0;                 // as in Transform
};

class ListedRows {
 public:
  virtual ~ListedRows() = default;

  // Whether V is the start of K. Its rows are then found only as K's.
  [[nodiscard]] virtual bool is_latent() const = 0;
  // `at` has a batch of the call, a head of the cache, and an entry of key_rows that is a token.
  [[nodiscard]] virtual StoredRow find(bool is_keys, const RowIndex& at) const = 0;
};

}  // namespace kvattn
