// Entry points that work on tensors.
#include "api/boundary.h"
#include "api/launch.h"
#include "core/convert.h"
#include "core/job.h"
#include "core/merge.h"

using namespace kvattn;

namespace {

enum class Purpose { plan, run };

struct Call {
  Call(const kva_context* context, const kva_attention* attention, Purpose purpose)
      : backend(*non_null("context", context).backend),
        problem(
            validate(read_sized("attention", attention), backend.handles(purpose == Purpose::run))),
        job(backend, problem, context->threads),
        // NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): Job sets its fields.
        plan(job.plan()) {}

  const Backend& backend;
  Problem problem;
  Job job;
  Plan plan;
};

RowLaunch read_conversion_launch(const kva_context* context, const kva_launch* given) {
  return row_launch_of(read_launch(context, given, KVA_LAUNCH_REQUIRE_FINITE));
}

}  // namespace

kva_status kva_plan_attention(kva_context* context, const kva_attention* attention,
                              kva_plan* plan) {
  return guarded([&] {
    const Call call(context, attention, Purpose::plan);
    write_plan(call.backend, call.problem, call.plan, plan);
  });
}

kva_status kva_prepare_attention(kva_context* context, const kva_attention* attention,
                                 const kva_launch* launch) {
  return guarded([&] {
    const Call call(context, attention, Purpose::plan);
    const Workspace workspace(*context, read_launch(context, launch), call.problem,
                              call.plan.workspace_bytes);
    call.job.prepare();
  });
}

kva_status kva_attend(kva_context* context, const kva_attention* attention,
                      const kva_launch* launch) {
  return guarded([&] {
    const Call call(context, attention, Purpose::run);
    const Workspace workspace(*context, read_launch(context, launch), call.problem,
                              call.plan.workspace_bytes);
    require_finished(call.job.run(workspace.execution()));
  });
}

kva_status kva_merge(kva_context* context, const kva_partials* partials, const kva_launch* launch) {
  return guarded([&] {
    const RowLaunch how = row_launch_of(read_launch(context, launch));
    merge(*context->backend, read_sized("partials", partials), how);
  });
}

kva_status kva_encode(kva_context* context, const kva_tensor* values, const kva_tensor* cache,
                      const kva_launch* launch) {
  return guarded([&] {
    const RowLaunch how = read_conversion_launch(context, launch);
    encode(*context->backend, non_null("values", values), non_null("cache", cache), how);
  });
}

kva_status kva_decode(kva_context* context, const kva_tensor* cache, const kva_tensor* values,
                      const kva_launch* launch) {
  return guarded([&] {
    const RowLaunch how = read_conversion_launch(context, launch);
    decode(*context->backend, non_null("cache", cache), non_null("values", values), how);
  });
}

kva_status kva_rotate(kva_context* context, kva_rotation rotation, const kva_tensor* from,
                      const kva_tensor* to, const kva_launch* launch) {
  return guarded([&] {
    const RowLaunch how = read_conversion_launch(context, launch);
    rotate(*context->backend, rotation, non_null("from", from), non_null("to", to), how);
  });
}
