#include "backends/cpu/tile.h"

namespace kvattn::cpu {

Tile::Tile(const Problem& problem, const Kernels& kernels, Arena& arena)
    : problem_(problem),
      kernels_(kernels),
      key_size_(padded_size(problem.k.size)),
      value_size_(padded_size(problem.v.size)),
      float_keys_(arena.take<float>(int64_t{kTileKeys} * float_stride())),
      short_keys_(arena.take<float>(int64_t{kTileKeys} * short_stride())),
      rows_(arena.take<float>(int64_t{kernels.lanes} * std::max(key_size_, value_size_))),
      values_{.words = arena.take<float>(int64_t{value_tile_words(1)} * value_size_)},
      byte_values_{.words = arena.take<float>(int64_t{value_tile_words(4)} * value_size_),
                   .column_sums = arena.take<float>(value_size_)} {}

void Tile::move_to(int64_t batch, int64_t query_head, Range keys) {
  batch_ = batch;
  query_head_ = query_head;
  keys_ = keys;
  has_float_keys_ = has_short_keys_ = has_values_ = has_byte_values_ = false;
}

void Tile::prefetch(Range keys, Errands& errands) const {
  std::array<const std::byte*, kTileKeys> tokens;
  for (const View* cache : {&problem_.k, &problem_.v}) {
    problem_.locate(*cache, batch_, keys, tokens.data());
    const int64_t head = problem_.head_offset(*cache, query_head_);
    const int64_t bytes = cache->row_bytes();
    for (int key = 0; key < keys.size(); ++key) errands.add(tokens[key] + head, bytes);
  }
}

template <class Take>
void Tile::decode(const View& cache, Take take) const {
  constexpr int kRowsAhead = 8;  // rows lie too far apart for the processor to guess the next
  std::array<const std::byte*, kTileKeys> tokens;
  problem_.locate(cache, batch_, keys_, tokens.data());
  const int64_t head = problem_.head_offset(cache, query_head_);
  const int64_t row_bytes = cache.row_bytes();
  const int padded = padded_size(cache.size);
  const auto count = static_cast<int>(keys_.size());
  const auto prefetch = [&](int key) {
    if (key < count) prefetch_row(tokens[key] + head, row_bytes);
  };
  const auto to_floats = kernels_.of(*cache.format).to_floats;
  for (int key = 0; key < kRowsAhead; ++key) prefetch(key);
  for (int first = 0; first < round_up(count, kKeyStep); first += kernels_.lanes) {
    float* row = rows_;
    for (int key = first; key < first + kernels_.lanes; ++key, row += padded) {
      prefetch(key + kRowsAhead);
      if (key < count) {
        to_floats(tokens[key] + head, static_cast<int>(cache.size), row);
      } else {
        std::fill_n(row, padded, 0.0F);
      }
    }
    take(first);
  }
}

const float* Tile::float_keys() {
  if (std::exchange(has_float_keys_, true)) return float_keys_;
  decode(problem_.k, [&](int first) {
    for (int row = 0; row < kernels_.lanes; ++row)
      std::copy_n(rows_ + row * key_size_, key_size_, float_keys_ + (first + row) * float_stride());
  });
  return float_keys_;
}

const float* Tile::short_keys() {
  if (std::exchange(has_short_keys_, true)) return short_keys_;
  decode(problem_.k, [&](int first) {
    kernels_.quantize_rows(rows_, key_size_, short_keys_ + first * short_stride(), short_stride(),
                           &key_steps_[first]);
  });
  greatest_step_ = std::ranges::max(std::span(key_steps_).first(keys_.size()));
  return short_keys_;
}

float Tile::greatest_step(const KeySet& keys) const {
  if (keys.all()) return greatest_step_;
  float greatest = 0;
  for (int key = 0; key < keys_.size(); ++key) {
    if (keys[key]) greatest = std::max(greatest, key_steps_[key]);
  }
  return greatest;
}

void Tile::pack(const ValueKernels& packer, ValueTile& values) const {
  const auto size = static_cast<int>(problem_.v.size);
  values.faulty = {};
  values.coarse = false;
  decode(problem_.v, [&](int first) { packer.pack(rows_, size, first, values); });
  if (packer.close != nullptr) packer.close(static_cast<int>(keys_.size()), size, values);
}

const ValueTile& Tile::values(const ValueKernels& packer) {
  if (!std::exchange(has_values_, true)) pack(packer, values_);
  return values_;
}

const ValueTile& Tile::byte_values() {
  if (!std::exchange(has_byte_values_, true)) pack(kernels_.values_int8, byte_values_);
  return byte_values_;
}

}  // namespace kvattn::cpu
