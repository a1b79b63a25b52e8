// Attention over a cache. Each step is one paged call, between a rotation of Q and one of the
// output.
#pragma once

#include "cache/cache.h"

namespace kvattn::cache {

class Attend {
 public:
  // Validates. With handles that are required, it also makes room for the call.
  Attend(Cache& cache, const kva_cache_batch& batch, const kva_attention& attention,
         Handles handles, int threads);

  // Has the caller's operands, and the cache's formats.
  [[nodiscard]] const Problem& problem() const { return given_; }
  [[nodiscard]] Plan plan() const;
  [[nodiscard]] Outcome run(const Execution& how);

 private:
  // Consecutive sequences that share a block table, whose rows are as long as the longest needs.
  struct Part {
    Range sequences;
    int64_t longest = 0;                      // without the skipped pages
    Range table, lengths, positions, starts;  // among the index arrays; empty if not needed
  };

  // Some of a part's queries, as the kernels take them.
  struct Step {
    Problem main;
    Problem offsets;  // absent unless the key mean must be put back
  };

  void validate(const kva_attention& attention, Handles handles);
  void check_ring(int64_t i) const;
  void lay_out_indices();
  void fill_indices(const Part& part, Range tokens);
  [[nodiscard]] int64_t first_position(int64_t i) const;
  [[nodiscard]] int64_t skipped_pages(int64_t i) const;
  [[nodiscard]] int64_t table_keys(int64_t i) const;
  [[nodiscard]] Part part_from(int64_t first) const;
  [[nodiscard]] int64_t step_count() const;
  [[nodiscard]] Range step_tokens(const Part& part, int64_t number) const;
  [[nodiscard]] View rows_of(const View& view, const Part& part, Range tokens) const;
  [[nodiscard]] int64_t room_bytes() const;
  [[nodiscard]] Step step(const Part& part, Range tokens) const;
  [[nodiscard]] Outcome run_step(const Part& part, Range tokens, const Execution& how);
  [[nodiscard]] Problem offsets_of(const View& q, const View& spare, const View& offsets) const;

  Scratch& scratch_;
  int threads_;
  int64_t step_queries_;
  Problem given_;
  Batch batch_;
  const Layer& layer_;
  bool needs_offsets_ = false;
  int64_t least_dropped_ = INT64_MAX;  // pages, by any of the sequences
  int64_t table_limit_ = 0;            // entries in any part's table
  std::span<int64_t> entries_;
};

}  // namespace kvattn::cache
