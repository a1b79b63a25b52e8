// The decode engine's inner part: attention of a few rows over one split of the keys.
#pragma once

#include "backends/cpu/arena.h"
#include "backends/cpu/engine.h"
#include "backends/cpu/masking.h"

namespace kvattn::cpu {

// The rows that are streamed together: the same rows of some neighbouring groups.
struct RowBlock {
  int64_t batch = -1;
  Range groups, rows;

  [[nodiscard]] int64_t size() const { return groups.size() * rows.size(); }
  [[nodiscard]] RowIndex at(const Problem& problem, int64_t index) const {
    return row_index(problem, batch, groups.begin + index / rows.size(),
                     rows.begin + index % rows.size());
  }
  bool operator==(const RowBlock&) const = default;
};

// A RowBlock's result over some keys.
struct PartialRows {
  Weight* weights;
  float* sums;  // [row][padded]

  void clear(int64_t rows, int padded) const {
    std::fill_n(weights, rows, Weight{});
    std::fill_n(sums, rows * padded, 0.0F);
  }
};

// How K or V gets from the cache to the multiplier.
enum class Route {
  integer,  // unpacked in registers
  f32,      // widened in registers
  staged,   // through a tile of f32
};
Route route_of(const Problem& problem, const Kernels& kernels, const View& cache);

class Streamer {
 public:
  Streamer(const Problem& problem, const Kernels& kernels, int64_t most_rows, Arena& arena);

  void begin(const RowBlock& block, const PartialRows& into);
  // Prefetches, during the next fold_tile, the tile that will follow it.
  void look_ahead(const RowBlock& block, Range tile);
  void fold_tile(Range tile);
  // If not, nothing has been written since begin().
  [[nodiscard]] bool saw_keys() const { return saw_keys_; }

 private:
  // Neighbouring rows of a group that see a tile alike.
  struct Run {
    Range rows;  // within the block's rows
    Coverage coverage;
    MaskRow mask;
  };

  using Tokens = std::array<const std::byte*, kStreamKeys>;

  void load_queries();
  void find_runs(int64_t group, Range tile);
  int select_keys(const Run& run, Range tile);
  CacheRows stage(const View& cache, CacheRows rows);
  void score(const CacheRows& keys, Range rows);
  void fold_run(int64_t group, const Run& run, int count);

  const Problem& problem_;
  const Kernels& kernels_;
  Masking masking_;
  Route key_route_, value_route_;
  int key_size_, value_size_;

  float* queries_;
  RowTerms* terms_;
  RowTerms* run_terms_;
  MaskRow* masks_;
  Run* runs_;
  float* scores_;
  float* keep_;
  float* row_;
  float* staged_;

  RowBlock block_;
  PartialRows into_{};
  bool saw_keys_ = false, has_queries_ = false;
  int run_count_ = 0;
  bool has_lookahead_ = false;
  std::array<Lookahead, 2> ahead_;  // K, then V
  std::array<Tokens, 2> tile_tokens_{}, selected_tokens_{}, next_tokens_{};
  Tokens staged_tokens_{};
  std::array<float, kStreamKeys> bias_{};
};

}  // namespace kvattn::cpu
