#include "api/launch.h"

#include <cstdio>

#include "api/boundary.h"

namespace kvattn {

kva_launch read_launch(const kva_context* context, const kva_launch* given, uint64_t usable_flags) {
  const auto launch = read_optional("launch", given);
  non_null("context", context).backend->device().check_queue(launch.queue);
  if ((launch.flags & ~uint64_t{KVA_LAUNCH_REQUIRE_FINITE}) != 0)
    fail(KVA_UNSUPPORTED, "launch has flags ", launch.flags,
         "; the only one is KVA_LAUNCH_REQUIRE_FINITE");
  require((launch.flags & ~usable_flags) == 0,
          "launch has KVA_LAUNCH_REQUIRE_FINITE, which applies only to kva_encode, kva_decode and "
          "kva_rotate");
  return launch;
}

RowLaunch row_launch_of(const kva_launch& launch) {
  return {launch.queue,
          {launch.cancelled, launch.cancelled_user},
          (launch.flags & KVA_LAUNCH_REQUIRE_FINITE) != 0};
}

void write_plan(const Backend& backend, const Problem& problem, const Plan& plan, kva_plan* to) {
  const Target target = backend.target();
  kva_plan result{.workspace_bytes = plan.workspace_bytes,
                  .work_items = plan.items,
                  .key_splits = plan.key_splits};
  std::snprintf(result.kernel, sizeof result.kernel, "%s %s %s K=%s:%s V=%s:%s",
                target.backend_name, target.variant, plan.engine, problem.k.format->name,
                plan.key_arithmetic, problem.v.format->name, plan.value_arithmetic);
  write_sized("plan", to, result);
}

Workspace::Workspace(kva_context& context, const kva_launch& launch, const Problem& problem,
                     int64_t needed)
    : execution_{address_of("workspace", launch.workspace, context.backend->handles()),
                 launch.queue,
                 {launch.cancelled, launch.cancelled_user},
                 launch.workspace.handle} {
  if (execution_.workspace == nullptr) {
    require(launch.workspace_bytes == 0, "workspace_bytes is ", launch.workspace_bytes,
            ", but the workspace's handle is null");
    borrow(context, needed);
    return;
  }
  if (launch.workspace_bytes < needed) {
    fail(KVA_WORKSPACE_TOO_SMALL, "workspace_bytes is ", launch.workspace_bytes,
         ", but this call needs ", needed, "; kva_plan_attention gives the size");
  }
  require_within("workspace", launch.workspace, {0, needed}, context.backend->handles());
  const View used = view_of_bytes("workspace", execution_.workspace, needed);
  require_apart_from_inputs(used, problem);
  require_apart(used, {&problem.output, &problem.log_sum_exp});
}

void Workspace::borrow(kva_context& context, int64_t needed) {
  turn_ = std::unique_lock(context.workspace_turns);
  if (context.workspace_bytes < needed) {
    const int64_t bytes = context.backend->workspace_to_allocate(needed);
    context.workspace.reset();
    context.workspace_bytes = 0;
    context.workspace = context.backend->device().allocate(bytes);
    context.workspace_bytes = bytes;
  }
  execution_.workspace_handle = context.workspace.get();
  execution_.workspace = context.backend->device().address(execution_.workspace_handle);
}

void require_finished(Outcome outcome) {
  if (outcome == Outcome::cancelled) fail_as_cancelled();
}

}  // namespace kvattn
