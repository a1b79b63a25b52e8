// One layer of the host's KV cache, as its graphs show it.
#pragma once

#include <compare>
#include <optional>
#include <span>

#include "host.h"

namespace kvattn::ggml {

// The K or V of a layer. A cell is one token's row, which has all its heads.
struct CacheSide {
  const std::byte* data = nullptr;
  int type = 0;
  bool is_rotated = false;  // by its encoder, as in the turbo formats
  int64_t cells = 0, cell_bytes = 0, cell_values = 0;
  int64_t streams = 1;  // parts that each hold one sequence, unless there is only one

  [[nodiscard]] const std::byte* cell(int64_t number) const { return data + number * cell_bytes; }
  // How many values some whole blocks hold.
  [[nodiscard]] int64_t values_in(int64_t bytes) const { return bytes * cell_values / cell_bytes; }
  auto operator<=>(const CacheSide&) const = default;
};

struct CacheLayer {
  std::array<CacheSide, 2> key_and_value;

  // Just one if V lies inside K.
  [[nodiscard]] std::span<const CacheSide> sides() const {
    return std::span(key_and_value).first(key_and_value[0] == key_and_value[1] ? 1 : 2);
  }
  auto operator<=>(const CacheLayer&) const = default;
};

// What an attention node reads. Nothing unless K or V has 8 bits or fewer, both are token-major
// views of the same cells, and each sequence has one mask for all heads.
std::optional<CacheLayer> quantized_cache_of(const Host& host, const Tensor& attention);

// The last of a graph's nodes from `begin` to `end` that stores a batch in `side`. Nothing unless
// it takes f32 rows, and is followed by a view.
std::optional<int> find_write(const Host& host, Graph* graph, int begin, int end,
                              const CacheSide& side);

// The cell that such a node stores a row in.
int64_t cell_written(const Tensor& write, int64_t row);

}  // namespace kvattn::ggml
