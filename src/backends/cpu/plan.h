// How a call is cut up, and which kernels it takes.
//
// A work item is a block of rows against a split of the keys, which it walks a tile at a time. A
// leaf is an aligned run of tiles with an online softmax of its own; merger.h joins them. Tiles and
// leaves follow from the problem alone, so the size of items can follow the thread count without
// changing a bit.
#pragma once

#include "backends/cpu/arena.h"
#include "core/backend.h"

namespace kvattn::cpu {

// Up to this many queries count as decode. Its choices do not depend on their number, so a draft
// token gets the same bits alone or in a batch.
constexpr int64_t most_decode_queries(int64_t group_size) {
  return std::max<int64_t>(8, 16 / group_size);
}

// Whether K or V lies as interleaving.h describes.
inline bool is_interleaved(const Problem& problem, const View& cache) {
  return cache.format->is_uniform() && !problem.keeps_rows;
}

// In bytes, the weights of at most so many keys are rounded together. Each may cost the output
// 1 / (4 * 255^2), so twice as many would leave no room under the bound for hard data.
inline constexpr int64_t kShortTileKeys = 64;

// The same rows of some neighbouring groups. A group's rows have a query's heads side by side.
struct RowBlock {
  int64_t batch = -1;
  Range groups, rows;

  [[nodiscard]] int64_t size() const { return groups.size() * rows.size(); }
  [[nodiscard]] RowIndex at(const Problem& problem, int64_t index) const {
    const int64_t row = rows.begin + index % rows.size();
    const int64_t group = groups.begin + index / rows.size();
    return {batch, group * problem.group_size + row % problem.group_size, row / problem.group_size};
  }
  bool operator==(const RowBlock&) const = default;
};

// Leaves grow with their position: soon to their usual size, so that even a short context has many,
// and later so that their tree has a bounded depth at any length.
struct Leaves {
  int64_t least, usual, most;
  int doubling_bits;  // from a position to twice that, at most 2^this leaves are below `most`

  [[nodiscard]] int64_t size_at(int64_t key) const {
    const auto start = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(key)));
    const int64_t early = std::clamp(start / 16, least, usual);  // 16 leaves for each doubling
    return std::clamp(start >> doubling_bits, early, most);
  }
};

struct Item {
  RowBlock block;  // may be empty
  Range splits;    // of all the block's items
  int64_t split = 0;
  Range keys;  // the whole tiles of the split that the block's windows reach
};

// What is decided without regard to the number of threads or keys, and so sizes the workspace.
class Tiling {
 public:
  // Partial results that a worker holds beside its item's own.
  static constexpr int kMaxStackDepth = 10;
  // Each item that has only part of its rows' keys needs a slot for its result.
  static constexpr int64_t kSlotsPerThread = 16;

  Tiling(const Problem& given, const Kernels& all);

  // The batch has the work of `busy` sequences that are as long as the longest.
  [[nodiscard]] Plan plan(int threads, int64_t busy) const;
  [[nodiscard]] Item item(const Plan& plan, int64_t index) const;
  [[nodiscard]] Leaves leaves(int64_t queries) const;
  // In bytes one row may err by more than the bound on the mean, so they need rows to average over.
  [[nodiscard]] bool averages_over(int rows) const { return !is_decode || problem.q.heads >= rows; }

  const Problem& problem;
  const Kernels& kernels;
  bool is_decode;
  const KeyPipeline* keys;
  const KeyPipeline* float_keys;  // for rows whose integers are too coarse
  const ValuePipeline* values;
  int64_t tile_keys;
  bool has_byte_weights;
  // For each thread: the rows of an item, of all its slots, and of its stack of leaves.
  int64_t item_rows, slot_rows, stack_rows;

 private:
  [[nodiscard]] int64_t rows_for(int64_t queries) const;
  [[nodiscard]] int64_t most_groups(int64_t rows) const;
  [[nodiscard]] int64_t reach() const;
  void split_keys(Plan& plan) const;

  int64_t row_limit_;
};

}  // namespace kvattn::cpu
