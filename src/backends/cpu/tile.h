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

  const float* values(const PanelKernels& packer);
  // After values().
  [[nodiscard]] const float* value_peaks() const { return value_peaks_.data(); }
  [[nodiscard]] const KeySet& faulty_values() const { return faulty_values_; }

 private:
  // Keeps rows of a power-of-two size from falling into the same cache sets.
  static constexpr int kSpareWords = kCacheLine / sizeof(float);

  // Calls take(key) after decoding each key's row to place(key). Zeros follow the last key.
  template <class Place, class Take>
  void decode(const View& cache, Place place, Take take) const;

  const Problem& problem_;
  const Kernels& kernels_;
  int key_size_, value_size_;
  float* float_keys_;
  float* short_keys_;
  float* values_;
  float* rows_;

  int64_t batch_ = 0, query_head_ = 0;
  Range keys_;
  bool has_float_keys_ = false, has_short_keys_ = false, has_values_ = false;
  std::array<float, kTileKeys> key_steps_{};
  float greatest_step_ = 0;
  std::array<float, kTileKeys> value_peaks_{};
  KeySet faulty_values_;
};

}  // namespace kvattn::cpu
