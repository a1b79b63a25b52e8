#include "host_cache.h"

#include <cstring>

#include "types.h"

namespace kvattn::ggml {
namespace {

std::optional<CacheSide> side_of(const Host& host, const Tensor& view) {
  const Tensor* storage = view.view_source;
  const TypeTraits& traits = *host.type_traits(view.type);
  const size_t cell_bytes = view.strides[1];
  if (storage == nullptr || !host.is_view(*storage) || storage->data == nullptr || cell_bytes == 0)
    return {};
  const size_t start = view.view_offset % cell_bytes;
  const size_t head_bytes = view.extents[0] / traits.block_values * traits.block_bytes;
  const size_t head_stride = view.extents[2] == 1 ? 0 : view.strides[2];
  for (const size_t bytes : {cell_bytes, start, head_stride}) {
    if (bytes % traits.block_bytes != 0) return {};
  }
  if (start + (view.extents[2] - 1) * head_stride + head_bytes > cell_bytes) return {};
  return CacheSide{static_cast<const std::byte*>(storage->data),
                   view.type,
                   kva::describe(format_of(host, view.type)).rotation_values != 0,
                   static_cast<int64_t>(storage->extents[3] * storage->strides[3] / cell_bytes),
                   static_cast<int64_t>(cell_bytes),
                   static_cast<int64_t>(cell_bytes / traits.block_bytes) * traits.block_values,
                   storage->strides[1] == cell_bytes ? storage->extents[2] : 1};
}

// In cells: where a view starts, and how far apart its batches are.
std::optional<std::pair<size_t, size_t>> placing_of(const Tensor& view) {
  const size_t batch_stride = view.extents[3] == 1 ? 0 : view.strides[3];
  if (batch_stride % view.strides[1] != 0) return {};
  return std::pair(view.view_offset / view.strides[1], batch_stride / view.strides[1]);
}

bool is_quantized(const CacheSide& side) { return side.cell_bytes < 2 * side.cell_values; }

bool stores_whole_cells(const Tensor& write, const CacheSide& side) {
  const Tensor& rows = *write.sources[0];
  const Tensor& cells = *write.sources[1];
  return write.view_offset == 0 && write.type == side.type &&
         write.strides[1] == static_cast<size_t>(side.cell_bytes) && rows.type == kF32 &&
         rows.strides[0] == sizeof(float) &&
         rows.extents == std::array<int64_t, 4>{side.cell_values, cells.extents[0], 1, 1};
}

}  // namespace

std::optional<CacheLayer> quantized_cache_of(const Host& host, const Tensor& attention) {
  const Tensor& k = *attention.sources[kK];
  const Tensor& v = *attention.sources[kV];
  const Tensor* mask = attention.sources[kMask];
  if (mask == nullptr || mask->type != kF16 || mask->extents[2] != 1 ||
      mask->extents[3] != attention.extents[3])
    return {};
  const std::optional<CacheSide> keys = side_of(host, k);
  const std::optional<CacheSide> values = side_of(host, v);
  if (!keys || !values || !(is_quantized(*keys) || is_quantized(*values))) return {};
  if (!placing_of(k) || placing_of(k) != placing_of(v)) return {};
  return CacheLayer{{*keys, *values}};
}

std::optional<int> find_write(const Host& host, Graph* graph, int begin, int end,
                              const CacheSide& side) {
  for (int i = end - 1; i >= begin; --i) {
    const Tensor& node = *host.node_at(graph, i);
    if (!host.is_set_rows(node) || !host.needs_result(node) || storage_of(&node)->data != side.data)
      continue;
    const Tensor& next = *host.node_at(graph, i + 1);
    if (stores_whole_cells(node, side) && host.is_view(next) && host.needs_result(next)) return i;
    break;
  }
  return {};
}

int64_t cell_written(const Tensor& write, int64_t row) {
  const Tensor& cells = *write.sources[1];
  const auto read = [&]<class Index>(Index index) -> int64_t {
    std::memcpy(&index, static_cast<const std::byte*>(cells.data) + row * cells.strides[0],
                sizeof index);
    return index;
  };
  return cells.type == kI32 ? read(int32_t{}) : read(int64_t{});
}

}  // namespace kvattn::ggml
