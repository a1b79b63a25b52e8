// One head's K and V for a tile of a cache's listed tokens, decoded to f32; see listed_rows.h.
#pragma once

#include "backends/cpu/plan.h"
#include "core/listed_rows.h"

namespace kvattn::cpu {

class ListedTile {
 public:
  // Takes no memory unless the problem has listed rows.
  ListedTile(const Tiling& tiling, Arena& arena);

  // Gives each key's two rows, which last until the next call. Padding is zeros.
  void decode(int64_t batch, int64_t head, Range tile, const std::byte** keys,
              const std::byte** values) const;

 private:
  void decode_side(bool is_keys, int64_t batch, int64_t head, Range tile,
                   const std::byte** rows) const;
  void decode_row(const StoredRow& row, bool is_keys, int size, float* out) const;

  const Problem& problem_;
  const Kernels& kernels_;
  float* keys_ = nullptr;
  float* values_ = nullptr;
  float* spare_row_ = nullptr;
  StoredRow* stored_ = nullptr;
};

}  // namespace kvattn::cpu
