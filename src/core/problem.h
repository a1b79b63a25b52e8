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
  int64_t first_query;  // the position of q's token 0, even if that is another sequence's
  int64_t begin = 0;    // no query sees a key before this one
};

class ListedRows;

struct Problem {
  View q, k, v, output, log_sum_exp, mask, sinks, logit_offsets;
  IndexView key_lengths, query_positions, key_positions, block_table, query_starts, key_rows;
  int64_t batches = 0;
  // A sequence with fewer or more queries is left to another part of the call; see job.h.
  int64_t fewest_queries = 0, queries = 0;
  int64_t max_queries = 0;  // in any part
  int64_t keys = 0;         // the most that a sequence has, or can have if lengths were not read
  int64_t list_length = 0;  // of each sequence in key_rows
  // Consecutive query heads that share both a K head and a V head.
  int64_t group_size = 1;
  int64_t window_left = kNoWindow, window_right = kNoWindow;
  float scale = 1, softcap = 0, alibi_max_bias = 0;
  bool exact = false;
  // For a kva_cache, whose pages lie in many buffers and whose block table reaches across them.
  std::span<void* const> pages;
  bool has_sound_indices = false;
  // Also for a kva_cache: each sequence's first key that can be seen, and the bytes of a mask's row
  // that come before its key 0.
  IndexView key_begins, mask_starts;
  // What was taken off K, in f16 at multiples of 16 bytes, with a row for each kPageTokens keys.
  // With a block table, pages have that many tokens, and this has no stride for tokens.
  View key_means;
  // Whether a uniform format lies row by row, even on a backend that has an order of its own.
  bool keeps_rows = false;
  // If set, it decodes the tokens in key_rows, and K and V are f32 with no memory. Host only.
  const ListedRows* listed_rows = nullptr;

  [[nodiscard]] int64_t groups() const { return q.heads / group_size; }
  [[nodiscard]] bool has_indices() const {
    return key_lengths || query_positions || block_table || query_starts || key_rows;
  }

  // A sequence's tokens of q. In a ragged batch, q and the outputs have a batch_stride of 0.
  [[nodiscard]] Range tokens(int64_t batch) const {
    return query_starts ? Range{query_starts[batch], query_starts[batch + 1]} : Range{0, queries};
  }

  // A sequence's rows in any group: its (query, head) pairs, with a query's heads side by side.
  [[nodiscard]] Range rows(int64_t batch) const {
    const Range own = tokens(batch);
    if (own.size() < fewest_queries || own.size() > queries) return {};
    return {own.begin * group_size, own.end * group_size};
  }
  [[nodiscard]] int64_t rows_per_group() const { return queries * group_size; }  // at most

  [[nodiscard]] Sequence sequence(int64_t batch) const {
    const int64_t length = key_lengths ? key_lengths[batch] : key_rows ? listed_keys(batch) : keys;
    const int64_t begin = key_begins ? key_begins[batch] : 0;
    if (!query_positions) return {length, length - tokens(batch).end, begin};
    const int64_t first_key = key_positions ? key_positions[batch] : 0;
    return {length, query_positions[batch] - first_key - tokens(batch).begin, begin};
  }

  // The keys that the window and the sequence's length let a query see.
  [[nodiscard]] Range window(const Sequence& sequence, int64_t query) const {
    const int64_t position = sequence.first_query + query;
    return Range{position - window_left, position + window_right + 1}.within(
        {sequence.begin, sequence.keys});
  }

  [[nodiscard]] const std::byte* mask_row(const RowIndex& query) const {
    return mask.row({query.batch % mask.batches, query.head % mask.heads,
                     query.token - tokens(query.batch).begin}) +
           (mask_starts ? mask_starts[query.batch] : 0);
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
  // to a key, so pages and row lists are invisible to them. Padding leads to token 0.
  void locate(const View& cache, int64_t batch, Range tile, const std::byte** rows) const {
    if (key_rows) {
      key_rows.for_each(tile.shifted(list_start(batch)),
                        [&, first = cache.row({batch, 0, 0}), stride = cache.token_stride](
                            auto token) { *rows++ = first + (token < 0 ? 0 : token) * stride; });
      return;
    }
    for (int64_t key = tile.begin; key < tile.end;) {
      const RowIndex start = block_table ? page_of(batch, key) : RowIndex{batch, 0, key};
      const int64_t run = std::min(tile.end - key, cache.tokens - start.token);
      const std::byte* first = cache.row(start);
      for (int64_t i = 0; i < run; ++i) *rows++ = first + i * cache.token_stride;
      key += run;
    }
  }

  [[nodiscard]] RowIndex page_of(int64_t batch, int64_t key) const {
    const int64_t pages_per_sequence = block_table.count / batches;
    return {block_table[batch * pages_per_sequence + key / k.tokens], 0, key % k.tokens};
  }

  [[nodiscard]] const std::byte* key_mean(int64_t batch, int64_t query_head, int64_t key) const {
    return key_means.row({block_table ? page_of(batch, key).batch : batch, 0, key / kPageTokens}) +
           head_offset(key_means, query_head);
  }

  // Where a sequence's list begins in key_rows.
  [[nodiscard]] int64_t list_start(int64_t batch) const { return batch * list_length; }
  // How many of some keys are padding in key_rows.
  [[nodiscard]] int64_t count_padding(int64_t batch, Range tile) const;
  // Whether padding at the end of a list is left out of its length, which is when that moves
  // queries.
  [[nodiscard]] bool ends_before_padding() const;
  [[nodiscard]] int64_t listed_keys(int64_t batch) const;
};

// Throws an Error for the first rule that the call breaks. For a call that runs on the host, it
// also checks the contents of the index arrays.
Problem validate(const kva_attention& attention, Handles handles);
// The part of that which comes once the operands are views: the rules between them, and the
// options.
void complete(Problem& problem, const kva_attention& attention);

// These throw for a value of an index array that is out of range.
void check_position(const char* name, int64_t batch, int64_t position);
void check_key_length(int64_t batch, int64_t length, int64_t keys, const char* source);
void check_page(int64_t batch, int64_t key, int64_t page, int64_t pages);
void check_row(int64_t batch, int64_t key, int64_t token, int64_t tokens);
void check_start(const char* name, int64_t entry, int64_t start, Range allowed);
// The same for all of an array in host memory, whose sequences have at most `most` of `tokens`.
void check_starts(const IndexView& starts, int64_t tokens, int64_t most);
// Throws unless `rows` and `starts` can be a ragged batch.
int64_t count_ragged_sequences(const IndexView& starts, const View& rows);

void require_apart_from_inputs(const View& written, const Problem& problem);

}  // namespace kvattn
