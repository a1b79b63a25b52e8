// One attention call after validation, and the meaning of its options that all backends share.
#pragma once

#include <bit>
#include <cmath>

#include "core/integers.h"
#include "core/view.h"

namespace kvattn {

inline constexpr int64_t kMaxHeadSize = 1024;
inline constexpr int64_t kMaxPosition = int64_t{1} << 59;
inline constexpr int64_t kNoWindow = int64_t{1} << 62;  // farther than any two positions

// Positions here are relative to the sequence's first key.
struct Sequence {
  int64_t keys;
  int64_t first_query;
};

struct Problem {
  View q, k, v, output, log_sum_exp, mask, sinks, logit_offsets;
  IndexView key_lengths, query_positions, key_positions, block_table;
  int64_t keys = 0;  // the most that a sequence has, or can have if lengths were not read
  // Consecutive query heads that share both a K head and a V head.
  int64_t group_size = 1;
  int64_t window_left = kNoWindow, window_right = kNoWindow;
  float scale = 1, softcap = 0, alibi_max_bias = 0;
  bool exact = false;

  [[nodiscard]] int64_t groups() const { return q.heads / group_size; }

  [[nodiscard]] Sequence sequence(int64_t batch) const {
    const int64_t length = key_lengths ? key_lengths[batch] : keys;
    if (!query_positions) return {length, length - q.tokens};
    return {length, query_positions[batch] - (key_positions ? key_positions[batch] : 0)};
  }

  // The keys that the window and the sequence's length let a query see.
  [[nodiscard]] Range window(const Sequence& sequence, int64_t query) const {
    const int64_t position = sequence.first_query + query;
    return Range{position - window_left, position + window_right + 1}.within({0, sequence.keys});
  }

  [[nodiscard]] const std::byte* mask_row(const RowIndex& query) const {
    return mask.row({query.batch % mask.batches, query.head % mask.heads, query.token});
  }

  [[nodiscard]] bool biased_by_distance() const { return alibi_max_bias > 0 && !mask; }

  [[nodiscard]] double slope(int64_t head) const {
    if (alibi_max_bias <= 0) return 1;
    const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(q.heads)));
    const int64_t half_steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
    return std::exp2(-alibi_max_bias * static_cast<double>(half_steps) /
                     static_cast<double>(2 * power));
  }

  // From a token's first head in `cache` (K or V) to the one that serves a query head.
  [[nodiscard]] int64_t head_offset(const View& cache, int64_t query_head) const {
    return query_head / (q.heads / cache.heads) * cache.head_stride;
  }

  // Finds the first head of each of `tile`'s keys in `cache` (K or V). Kernels know no other way
  // to a key, so pages are invisible to them.
  void locate(const View& cache, int64_t batch, Range tile, const std::byte** rows) const {
    for (int64_t key = tile.begin; key < tile.end;) {
      const RowIndex start = block_table ? page_of(batch, key) : RowIndex{batch, 0, key};
      const int64_t run = std::min(tile.end - key, cache.tokens - start.token);
      const std::byte* first = cache.row(start);
      for (int64_t i = 0; i < run; ++i) *rows++ = first + i * cache.token_stride;
      key += run;
    }
  }

  [[nodiscard]] RowIndex page_of(int64_t batch, int64_t key) const {
    const int64_t pages_per_sequence = block_table.count / q.batches;
    return {block_table[batch * pages_per_sequence + key / k.tokens], 0, key % k.tokens};
  }
};

// Throws an Error for the first rule that the call breaks. For a call that runs on the host, it
// also checks the contents of the index arrays.
Problem validate(const kva_attention& attention, Handles handles);

// These throw for a value of an index array that is out of range.
void check_position(const char* name, int64_t batch, int64_t position);
void check_key_length(int64_t batch, int64_t length, int64_t keys, const char* source);
void check_page(int64_t batch, int64_t key, int64_t page, int64_t pages);

void require_apart_from_inputs(const View& written, const Problem& problem);

}  // namespace kvattn
