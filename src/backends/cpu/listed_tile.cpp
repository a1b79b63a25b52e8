#include "backends/cpu/listed_tile.h"

#include "backends/cpu/interleaving.h"
#include "backends/cpu/tile.h"

namespace kvattn::cpu {

ListedTile::ListedTile(const Tiling& tiling, Arena& arena)
    : problem_(tiling.problem), kernels_(tiling.kernels) {
  if (problem_.listed_rows == nullptr) return;
  keys_ = arena.take<float>(tiling.tile_keys * staged_stride(problem_.k.size));
  if (!problem_.listed_rows->is_latent())
    values_ = arena.take<float>(tiling.tile_keys * staged_stride(problem_.v.size));
  spare_row_ = arena.take<float>(padded_size(std::max(problem_.k.size, problem_.v.size)));
  stored_ = arena.take<StoredRow>(tiling.tile_keys);
}

void ListedTile::decode(int64_t batch, int64_t head, Range tile, const std::byte** keys,
                        const std::byte** values) const {
  decode_side(true, batch, head, tile, keys);
  if (problem_.listed_rows->is_latent()) {
    std::copy_n(keys, tile.size(), values);
  } else {
    decode_side(false, batch, head, tile, values);
  }
}

void ListedTile::decode_side(bool is_keys, int64_t batch, int64_t head, Range tile,
                             const std::byte** rows) const {
  // All rows are asked for before any is read, so that their cache misses overlap.
  for (int64_t key = 0; key < tile.size(); ++key) {
    const int64_t token = problem_.key_rows[problem_.list_start(batch) + tile.begin + key];
    const StoredRow& row = stored_[key] =
        token < 0 ? StoredRow{} : problem_.listed_rows->find(is_keys, {batch, head, token});
    if (token >= 0 && row.place_in_block < 0)
      prefetch_row(row.data, row.format->row_bytes(row.size));
    if (row.mean != nullptr) prefetch_row(row.mean, formats::f16.row_bytes(row.size));
  }
  const auto size = static_cast<int>((is_keys ? problem_.k : problem_.v).size);
  for (int64_t key = 0; key < tile.size(); ++key) {
    // An interleaved row is spread over its block, and a tile's blocks would overflow the cache.
    if (key + 1 < tile.size() && stored_[key + 1].place_in_block >= 0) {
      const StoredRow& next = stored_[key + 1];
      prefetch_row(next.data, kBlockKeys * next.format->row_bytes(next.size));
    }
    float* out = (is_keys ? keys_ : values_) + key * staged_stride(size);
    decode_row(stored_[key], is_keys, size, out);
    rows[key] = reinterpret_cast<const std::byte*>(out);
  }
}

void ListedTile::decode_row(const StoredRow& row, bool is_keys, int size, float* out) const {
  const auto stored = static_cast<int>(row.size);
  std::fill(out + stored, out + padded_size(size), 0.0F);
  if (row.format == nullptr) return;
  const FormatKernels& format = kernels_.of(*row.format);
  if (row.place_in_block >= 0) {
    decode_interleaved(*row.format, row.data, is_keys, row.place_in_block, {out, out + stored});
  } else if (const Order order = format.order; std::ranges::is_sorted(order)) {
    format.to_floats(row.data, stored, out);
  } else {
    format.to_floats(row.data, stored, spare_row_);
    for (int run = 0; run < stored; run += static_cast<int>(order.size())) {
      for (size_t i = 0; i < order.size(); ++i) out[run + order[i]] = spare_row_[run + i];
    }
  }
  if (row.mean != nullptr) {
    kernels_.of(formats::f16).to_floats(row.mean, stored, spare_row_);
    for (int i = 0; i < stored; ++i) out[i] += spare_row_[i];
  }
  if (row.rotation != 0) kernels_.rotate(out, size, row.rotation, Direction::forward);
}

}  // namespace kvattn::cpu
