// Joins the mask tensor, the window, a row list's padding and ALiBi's distances into one view of a
// tile of keys.
#pragma once

#include <optional>

#include "backends/cpu/kernels.h"
#include "core/problem.h"

namespace kvattn::cpu {

class Masking {
 public:
  Masking(const Problem& problem, const Kernels& kernels);

  [[nodiscard]] MaskRow row(const Sequence& sequence, const RowIndex& at) const {
    return {problem_.mask ? problem_.mask_row(at) : nullptr, problem_.window(sequence, at.token),
            sequence.first_query + at.token, at.batch};
  }

  // May say `mixed` of a tile that is really open or hidden.
  [[nodiscard]] Coverage coverage(std::span<const MaskRow> rows, Range tile) const;

  // Fills `bias` with what slope(h) multiplies, or kHidden: also from the tile's end on.
  void fill_bias(const MaskRow& row, Range tile, std::span<float> bias) const;

  void prefetch(std::span<const MaskRow> rows, Range tile, Errands& errands) const;

 private:
  [[nodiscard]] Range bytes(Range tile) const {
    return {tile.begin * entry_bytes_, tile.end * entry_bytes_};
  }

  const Problem& problem_;
  const Kernels& kernels_;
  int entry_bytes_ = 0;
  uint32_t hidden_pattern_ = 0;
};

// What some panels see of the first tiles. Most masks serve all heads, and a worker takes the same
// rows for one group of heads after another, so this spares reading the mask each time.
class CoverageMemo {
 public:
  explicit CoverageMemo(int64_t panels) : panels_(panels) {}

  void forget() { std::fill_n(known_.begin(), std::exchange(used_, 0), std::nullopt); }

  [[nodiscard]] std::optional<Coverage> recall(int64_t tile, int64_t panel) const {
    const int64_t index = tile * panels_ + panel;
    return index < used_ ? known_[index] : std::nullopt;
  }

  void note(int64_t tile, int64_t panel, Coverage coverage) {
    const int64_t index = tile * panels_ + panel;
    if (index >= std::ssize(known_)) return;
    known_[index] = coverage;
    used_ = std::max(used_, index + 1);
  }

 private:
  int64_t panels_;
  int64_t used_ = 0;
  std::array<std::optional<Coverage>, 4096> known_{};
};

}  // namespace kvattn::cpu
