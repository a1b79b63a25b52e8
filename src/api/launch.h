// What entry points share: the launch, and attention's workspace and the description of its plan.
#pragma once

#include "api/context.h"

namespace kvattn {

// `usable_flags` are those that apply to the call.
kva_launch read_launch(const kva_context* context, const kva_launch* given,
                       uint64_t usable_flags = 0);
RowLaunch row_launch_of(const kva_launch& launch);

void write_plan(const Backend& backend, const Problem& problem, const Plan& plan, kva_plan* to);

// The memory that one call works in: the caller's, or else the context's.
class Workspace {
 public:
  Workspace(kva_context& context, const kva_launch& launch, const Problem& problem, int64_t needed);

  [[nodiscard]] const Execution& execution() const { return execution_; }

 private:
  void borrow(kva_context& context, int64_t needed);

  Execution execution_;
  std::unique_lock<Turns> turn_;
};

void require_finished(Outcome outcome);

}  // namespace kvattn
