// One attention call, planned. A ragged batch may mix prompts with single tokens, which want
// different kernels, so it runs in two parts: the sequences with few queries, then the others.
#pragma once

#include <optional>

#include "core/backend.h"

namespace kvattn {

class Job {
 public:
  // The problem must outlive it.
  Job(const Backend& backend, const Problem& problem, int threads);

  // Names the last part's kernel, and counts the workspace and the items of both.
  [[nodiscard]] Plan plan() const;
  void prepare() const;
  [[nodiscard]] Outcome run(const Execution& how) const;

 private:
  struct Part {
    Problem problem;
    Plan plan;
  };

  const Backend& backend_;
  const Problem& whole_;
  std::optional<Part> few_;
  std::optional<Problem> many_;
  Plan last_plan_;
};

}  // namespace kvattn
