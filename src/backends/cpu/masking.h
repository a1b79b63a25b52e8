// Joins the mask tensor, the window, a row list's padding and ALiBi's distances into one view of a
// tile of keys.
#pragma once

#include "backends/cpu/kernels.h"

namespace kvattn::cpu {

// Some keys of a tile.
struct KeySet {
  std::array<uint64_t, 2> bits{};
  static_assert(kTileKeys == 128);

  void insert(int key) { bits[key / 64] |= uint64_t{1} << key % 64; }
  [[nodiscard]] int count() const { return std::popcount(bits[0]) + std::popcount(bits[1]); }
  // From the first to the last.
  [[nodiscard]] Range range() const {
    return {bits[0] != 0 ? std::countr_zero(bits[0]) : 64 + std::countr_zero(bits[1]),
            bits[1] != 0 ? 128 - std::countl_zero(bits[1]) : 64 - std::countl_zero(bits[0])};
  }
  template <class Visit>
  void for_each(Visit visit) const {
    for (int word = 0; word < 2; ++word) {
      for (uint64_t left = bits[word]; left != 0; left &= left - 1)
        visit(64 * word + std::countr_zero(left));
    }
  }
};

// What one query sees.
struct MaskRow {
  const std::byte* entries = nullptr;  // null without a mask tensor
  Range window;
  int64_t position = 0;
  int64_t batch = 0;

  bool operator==(const MaskRow&) const = default;
};

// No key outside `visible` is seen, and all within `open` are seen with nothing to add.
struct MaskExtent {
  Range visible, open;
};

class Masking {
 public:
  Masking(const Problem& problem, const Kernels& kernels);

  [[nodiscard]] MaskRow row(const Sequence& sequence, const RowIndex& at) const {
    return {problem_.mask ? problem_.mask_row(at) : nullptr, problem_.window(sequence, at.token),
            sequence.first_query + at.token, at.batch};
  }

  // Reads the row's entries in address order, so that few tiles need them again.
  [[nodiscard]] MaskExtent scan(const MaskRow& row, Range keys) const;

  // May say `mixed` of a tile that is really open or hidden.
  [[nodiscard]] Coverage coverage(const MaskRow& row, const MaskExtent& extent, Range tile) const {
    if (tile.within(extent.open) == tile) return Coverage::open;
    return tile.within(extent.visible).empty() ? Coverage::hidden : survey(row, tile);
  }

  // Writes kTileKeys values: what slope(h) multiplies, or kHidden, also from the tile's end on.
  KeySet fill_bias(const MaskRow& row, Range tile, float* out) const;

 private:
  [[nodiscard]] Coverage survey(const MaskRow& row, Range tile) const;

  const Problem& problem_;
  const Kernels& kernels_;
  int entry_bytes_ = 0;
  uint32_t hidden_pattern_ = 0;
};

}  // namespace kvattn::cpu
