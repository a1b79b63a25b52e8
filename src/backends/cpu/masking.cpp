#include "backends/cpu/masking.h"

#include "formats/codec.h"

namespace kvattn::cpu {

Masking::Masking(const Problem& problem, const Kernels& kernels)
    : problem_(problem), kernels_(kernels) {
  if (!problem.mask) return;
  entry_bytes_ = problem.mask.format->block_bytes();
  const std::array hidden{kHidden, kHidden};
  encode_row(*problem.mask.format, hidden.data(), 4 / entry_bytes_,
             reinterpret_cast<std::byte*>(&hidden_pattern_));
}

Coverage Masking::coverage(std::span<const MaskRow> rows, Range tile) const {
  // Windows move forward with the query, so the first and the last row bound the others.
  const Range first = rows.front().window;
  const Range last = rows.back().window;
  if (tile.within({first.begin, last.end}).empty()) return Coverage::hidden;
  const Coverage masked =
      problem_.mask ? kernels_.survey_mask(rows, bytes(tile), hidden_pattern_) : Coverage::open;
  if (masked == Coverage::hidden) return masked;
  const int64_t padding = problem_.key_rows ? problem_.count_padding(rows.front().batch, tile) : 0;
  if (padding == tile.size()) return Coverage::hidden;
  const bool plain = masked == Coverage::open && padding == 0 &&
                     tile.within(first).within(last) == tile && !problem_.biased_by_distance();
  return plain ? Coverage::open : Coverage::mixed;
}

void Masking::fill_bias(const MaskRow& row, Range tile, std::span<float> bias) const {
  const Range seen = row.window.within(tile).shifted(-tile.begin);
  if (seen.empty()) {
    std::ranges::fill(bias, kHidden);
    return;
  }
  if (problem_.mask) {
    kernels_.of(*problem_.mask.format)
        .to_floats(row.entries + bytes(tile).begin, static_cast<int>(tile.size()), bias.data());
  } else if (problem_.biased_by_distance()) {
    const auto ahead = static_cast<double>(tile.begin - row.position);
    for (int i = 0; i < static_cast<int>(seen.end); ++i)
      bias[i] = -std::abs(static_cast<float>(ahead + i));
  } else {
    std::ranges::fill(bias, 0.0F);
  }
  std::ranges::fill(bias.first(seen.begin), kHidden);
  std::ranges::fill(bias.subspan(seen.end), kHidden);
  if (!problem_.key_rows) return;
  problem_.key_rows.for_each(tile.shifted(problem_.list_start(row.batch)),
                             [entry = bias.data()](auto token) mutable {
                               *entry = token < 0 ? kHidden : *entry;
                               ++entry;
                             });
}

void Masking::prefetch(std::span<const MaskRow> rows, Range tile, Errands& errands) const {
  if (!problem_.mask) return;
  for (const MaskRow& row : rows) errands.add(row.entries + bytes(tile).begin, bytes(tile).size());
}

}  // namespace kvattn::cpu
