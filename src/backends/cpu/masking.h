// Joins the mask tensor, the window and ALiBi's distances into one view of a tile of keys.
#pragma once

#include "backends/cpu/kernels.h"
#include "core/problem.h"

namespace kvattn::cpu {

class Masking {
 public:
  Masking(const Problem& problem, const Kernels& kernels);

  [[nodiscard]] MaskRow row(const Sequence& sequence, const RowIndex& at) const {
    return {problem_.mask ? problem_.mask_row(at) : nullptr, problem_.window(sequence, at.token),
            sequence.first_query + at.token};
  }

  // May say `mixed` of a tile that is really open or hidden.
  [[nodiscard]] Coverage coverage(std::span<const MaskRow> rows, Range tile) const;

  // Fills `bias` with what slope(h) multiplies, or kHidden: also from the tile's end on.
  void fill_bias(const MaskRow& row, Range tile, std::span<float> bias) const;

  void prefetch(std::span<const MaskRow> rows, Range tile) const;

 private:
  [[nodiscard]] Range bytes(Range tile) const {
    return {tile.begin * entry_bytes_, tile.end * entry_bytes_};
  }

  const Problem& problem_;
  const Kernels& kernels_;
  int entry_bytes_ = 0;
  uint32_t hidden_pattern_ = 0;
};

}  // namespace kvattn::cpu
