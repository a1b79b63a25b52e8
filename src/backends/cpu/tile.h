// One head's K and V for kTileKeys keys, decoded into the forms that panels multiply. Each form
// is made when a panel first asks for it, so a hidden tile costs nothing.
#pragma once

#include <bitset>

#include "backends/cpu/arena.h"
#include "backends/cpu/engine.h"

namespace kvattn::cpu {

using KeySet = std::bitset<kTileKeys>;

class Tile {
 public:
  Tile(const Problem& problem, const Kernels& kernels, Arena& arena);

  void move_to(int64_t batch, int64_t query_head, Range keys);

  // Rows of float_stride() and short_stride() words.
  const float* float_keys();
  const float* short_keys();
  [[nodiscard]] int float_stride() const { return key_size_ + kSpareWords; }
  [[nodiscard]] int short_stride() const { return key_size_ / 2 + kSpareWords; }

  // After short_keys(): what one step of each key is worth, and the greatest among some keys.
  [[nodiscard]] const float* key_steps() const { return key_steps_.data(); }
  [[nodiscard]] float greatest_step(const KeySet& keys) const;

  const ValueTile& values(const ValueKernels& packer);
  const ValueTile& byte_values();

  // Of the same head.
  void prefetch(Range keys, Errands& errands) const;

 private:
  // Keeps rows of a power-of-two size from falling into the same cache sets.
  static constexpr int kSpareWords = kCacheLine / sizeof(float);

  // Decodes `lanes` rows at a time to rows_, and calls take(first key). Zeros follow the last key.
  template <class Take>
  void decode(const View& cache, Take take) const;
  void pack(const ValueKernels& packer, ValueTile& values) const;

  const Problem& problem_;
  const Kernels& kernels_;
  int key_size_, value_size_;
  float* float_keys_;
  float* short_keys_;
  float* rows_;
  ValueTile values_, byte_values_;

  int64_t batch_ = 0, query_head_ = 0;
  Range keys_;
  bool has_float_keys_ = false, has_short_keys_ = false, has_values_ = false,
       has_byte_values_ = false;
  TileFloats key_steps_{};
  float greatest_step_ = 0;
};

}  // namespace kvattn::cpu
