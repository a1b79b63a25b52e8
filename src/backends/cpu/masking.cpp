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

Coverage Masking::survey(const MaskRow& row, Range tile) const {
  if (tile.within(row.window).empty()) return Coverage::hidden;
  const Coverage masked = problem_.mask
                              ? kernels_.survey_mask(row.entries + tile.begin * entry_bytes_,
                                                     tile.size() * entry_bytes_, hidden_pattern_)
                              : Coverage::open;
  if (masked == Coverage::hidden) return masked;
  const int64_t padding = problem_.key_rows ? problem_.count_padding(row.batch, tile) : 0;
  if (padding == tile.size()) return Coverage::hidden;
  const bool plain = masked == Coverage::open && padding == 0 && tile.within(row.window) == tile &&
                     !problem_.biased_by_distance();
  return plain ? Coverage::open : Coverage::mixed;
}

MaskExtent Masking::scan(const MaskRow& row, Range keys) const {
  keys = keys.within(row.window);
  if (!problem_.mask && !problem_.key_rows)
    return {keys, problem_.biased_by_distance() ? Range{} : keys};
  MaskExtent extent;
  Range open;
  for (int64_t first = round_down(keys.begin, kTileKeys); first < keys.end; first += kTileKeys) {
    const Range tile = keys.within({first, first + kTileKeys});
    const Coverage coverage = survey(row, tile);
    if (coverage != Coverage::hidden) extent.visible = extent.visible.joined(tile);
    open = coverage == Coverage::open ? open.joined(tile) : Range{};
    if (open.size() > extent.open.size()) extent.open = open;
  }
  return extent;
}

KeySet Masking::fill_bias(const MaskRow& row, Range tile, float* out) const {
  const std::span bias(out, kTileKeys);
  const Range seen = row.window.within(tile).shifted(-tile.begin);
  if (seen.empty()) return {};
  if (problem_.mask) {
    kernels_.of(*problem_.mask.format)
        .to_floats(row.entries + tile.begin * entry_bytes_, static_cast<int>(tile.size()),
                   bias.data());
  } else if (problem_.biased_by_distance()) {
    const auto ahead = static_cast<double>(tile.begin - row.position);
    for (int i = 0; i < static_cast<int>(seen.end); ++i)
      bias[i] = -std::abs(static_cast<float>(ahead + i));
  } else {
    std::ranges::fill(bias, 0.0F);
  }
  std::ranges::fill(bias.first(seen.begin), kHidden);
  std::ranges::fill(bias.subspan(seen.end), kHidden);
  if (problem_.key_rows) {
    problem_.key_rows.for_each(tile.shifted(problem_.list_start(row.batch)),
                               [entry = out](auto token) mutable {
                                 *entry = token < 0 ? kHidden : *entry;
                                 ++entry;
                               });
  }
  return {{kernels_.visible_bits(out), kernels_.visible_bits(out + 64)}};
}

}  // namespace kvattn::cpu
