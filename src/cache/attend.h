// Attention over a cache. A step rotates Q, makes a paged call for each segment of the keys, turns
// their results back, and merges them. With row lists, the open segment's call stands for all.
#pragma once

#include "cache/append.h"
#include "cache/row_lists.h"
#include "cache/segments.h"

namespace kvattn::cache {

class Attend {
 public:
  // Validates, and changes nothing. Unless it `seals`, pages that are due are read as they are.
  Attend(Cache& cache, const kva_cache_batch& batch, const kva_attention& attention,
         Handles handles, int threads, bool seals);

  // Has the caller's operands, and the cache's formats.
  [[nodiscard]] const Problem& problem() const { return given_; }
  // Names the kernel for the sealed pages, if the layer has such.
  [[nodiscard]] Plan plan() const;
  [[nodiscard]] int64_t workspace_bytes() const;
  // Comes before run(). Returns whether it has found first tokens, which may change the plan.
  [[nodiscard]] bool observe(const Execution& how);
  [[nodiscard]] Outcome run(const Execution& given);
  // In place of those two: does all that would make them wait or allocate. `trial` may be null.
  void prepare(const TrialAppend* trial, const RowLaunch& how);

 private:
  // Consecutive sequences that share block tables, whose rows are as long as the longest needs.
  struct Part {
    Range sequences;
    std::array<SegmentTable, kSegmentCount> tables;
    int64_t most_queries = 0, step_queries = 0;
    Range starts;  // the last of the index arrays
  };

  // Some of each of a part's sequences' queries, and where their rows lie in scratch.
  struct Step {
    int64_t first_query;
    Range tokens;
    View rotated_q;
    std::array<View, kSegmentCount> outputs, log_sum_exps;  // absent if they are the caller's
    bool merges = false;
    int64_t bytes = 0;
  };

  void validate(const kva_attention& attention, Handles handles);
  void check_ring(int64_t i) const;
  [[nodiscard]] int64_t due_for(int64_t position) const {
    return seals_ ? layer_.due_for(position) : 0;
  }
  // How a segment's call pads and rotates.
  [[nodiscard]] const PageLayout& layout_for(Segment segment) const {
    return given_.key_rows ? layer_.sealed : layout_of(layer_, segment);
  }
  [[nodiscard]] int64_t queries_per_step(int64_t i) const;
  [[nodiscard]] Part part_from(int64_t first) const;
  template <class Visit>
  void for_each_part(Visit visit) const;
  template <class Visit>
  void for_each_kind_of_call(Visit visit) const;
  [[nodiscard]] static int64_t step_count(const Part& part);
  [[nodiscard]] View rows_of(const View& view, const Part& part, Range tokens) const;
  [[nodiscard]] Step step_of(const Part& part, int64_t number) const;
  [[nodiscard]] Problem problem_of(const Part& part, const Step& step, Segment segment) const;
  void make_room();
  void upload_indices(const Part& part, const Step& step, void* queue);
  void merge(const Part& part, const Step& step, const RowLaunch& how) const;
  [[nodiscard]] Outcome run_step(const Part& part, const Step& step, const Execution& how);

  Cache& cache_;
  Scratch& scratch_;
  int threads_;
  bool seals_;
  Problem given_;
  Batch batch_;
  const Layer& layer_;
  RowLists lists_{batch_, scratch_.backend};
  int64_t step_queries_;
  int64_t table_limit_ = 0;  // entries in any part's table
};

}  // namespace kvattn::cache
