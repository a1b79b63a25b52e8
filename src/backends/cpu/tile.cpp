#include "backends/cpu/tile.h"

namespace kvattn::cpu {

Tile::Tile(const Problem& problem, const Kernels& kernels, Arena& arena)
    : problem_(problem),
      kernels_(kernels),
      key_size_(padded_size(problem.k.size)),
      value_size_(padded_size(problem.v.size)),
      float_keys_(arena.take<float>(int64_t{kTileKeys} * float_stride())),
      short_keys_(arena.take<float>(int64_t{kTileKeys} * short_stride())),
      values_(arena.take<float>(int64_t{kValueTileWords} * value_size_)),
      rows_(arena.take<float>(std::max(key_size_, 2 * value_size_))) {}

void Tile::move_to(int64_t batch, int64_t query_head, Range keys) {
  batch_ = batch;
  query_head_ = query_head;
  keys_ = keys;
  has_float_keys_ = has_short_keys_ = has_values_ = false;
}

template <class Place, class Take>
void Tile::decode(const View& cache, Place place, Take take) const {
  constexpr int kRowsAhead = 8;  // rows lie too far apart for the processor to guess the next
  std::array<const std::byte*, kTileKeys> tokens;
  problem_.locate(cache, batch_, keys_, tokens.data());
  const int64_t head = problem_.head_offset(cache, query_head_);
  const int64_t row_bytes = cache.row_bytes();
  const auto count = static_cast<int>(keys_.size());
  const auto prefetch = [&](int key) {
    if (key >= count) return;
    const std::byte* row = tokens[key] + head;
    for (int64_t at = 0; at < row_bytes; at += kCacheLine) __builtin_prefetch(row + at);
    __builtin_prefetch(row + row_bytes - 1);
  };
  const auto to_floats = kernels_.of(*cache.format).to_floats;
  for (int key = 0; key < kRowsAhead; ++key) prefetch(key);
  for (int key = 0; key < round_up(count, kKeyStep); ++key) {
    prefetch(key + kRowsAhead);
    if (key < count) {
      to_floats(tokens[key] + head, static_cast<int>(cache.size), place(key));
    } else {
      std::fill_n(place(key), padded_size(cache.size), 0.0F);
    }
    take(key);
  }
}

const float* Tile::float_keys() {
  if (!std::exchange(has_float_keys_, true)) {
    decode(
        problem_.k, [&](int key) { return float_keys_ + key * float_stride(); },
        [](int /*key*/) {});
  }
  return float_keys_;
}

const float* Tile::short_keys() {
  if (std::exchange(has_short_keys_, true)) return short_keys_;
  greatest_step_ = 0;
  decode(
      problem_.k, [&](int /*key*/) { return rows_; },
      [&](int key) {
        auto* row = reinterpret_cast<int16_t*>(short_keys_ + key * short_stride());
        const float length = kernels_.quantize_row(rows_, key_size_, row);
        key_steps_[key] = std::isnan(length) ? INFINITY : length * (1 / kRowLength);
        greatest_step_ = std::max(greatest_step_, key_steps_[key]);
      });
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

const float* Tile::values(const PanelKernels& packer) {
  if (std::exchange(has_values_, true)) return values_;
  faulty_values_.reset();
  decode(
      problem_.v, [&](int key) { return rows_ + key % 2 * value_size_; },
      [&](int key) {
        if (key % 2 == 0) return;
        const unsigned faulty =
            packer.pack_values(rows_, value_size_, key - 1, values_, value_peaks_.data());
        if (faulty != 0) faulty_values_ |= KeySet(faulty) << (key - 1);
      });
  return values_;
}

}  // namespace kvattn::cpu
