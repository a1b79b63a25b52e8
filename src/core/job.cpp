#include "core/job.h"

namespace kvattn {

Job::Job(const Backend& backend, const Problem& problem, int threads)
    : backend_(backend), whole_(problem) {
  const int64_t few = backend.most_decode_queries(problem.group_size);
  if (problem.query_starts && few >= 1 && few < problem.queries) {
    few_ = Part{problem};
    few_->problem.queries = few;
    few_->plan = backend.plan(few_->problem, threads);
    many_ = problem;
    many_->fewest_queries = few + 1;
  }
  last_plan_ = backend.plan(many_ ? *many_ : problem, threads);
}

Plan Job::plan() const {
  Plan plan = last_plan_;
  if (few_) {
    plan.workspace_bytes = std::max(plan.workspace_bytes, few_->plan.workspace_bytes);
    plan.items += few_->plan.items;
  }
  return plan;
}

void Job::prepare() const {
  if (few_) backend_.prepare(few_->plan);
  backend_.prepare(last_plan_);
}

Outcome Job::run(const Execution& how) const {
  if (few_ && backend_.run(few_->problem, few_->plan, how) == Outcome::cancelled)
    return Outcome::cancelled;
  return backend_.run(many_ ? *many_ : whole_, last_plan_, how);
}

}  // namespace kvattn
