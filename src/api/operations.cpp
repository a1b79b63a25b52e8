// Entry points that work on tensors.
#include <cstdio>
#include <optional>

#include "api/boundary.h"
#include "api/context.h"
#include "core/convert.h"
#include "core/merge.h"

using namespace kvattn;

namespace {

kva_launch read_launch(const kva_context* context, const kva_launch* given) {
  const auto launch = read_optional("launch", given);
  non_null("context", context).backend->device().check_queue(launch.queue);
  return launch;
}

enum class Purpose { plan, run };

struct Call {
  Call(const kva_context* context, const kva_attention* attention, Purpose purpose)
      : backend(*non_null("context", context).backend),
        problem(
            validate(read_sized("attention", attention), backend.handles(purpose == Purpose::run))),
        plan(backend.plan(problem, context->threads)) {}

  const Backend& backend;
  Problem problem;
  Plan plan;
};

// Holds a context's workspace. A callback that asked for it again would wait for ever.
class WorkspaceLock {
 public:
  explicit WorkspaceLock(kva_context& context) : context_(context) {
    require(context.workspace_holder != std::this_thread::get_id(),
            "this thread is already within a call on this context; give the inner call a "
            "workspace or a context of its own");
    context.workspace_lock.lock();
    context.workspace_holder = std::this_thread::get_id();
  }
  WorkspaceLock(const WorkspaceLock&) = delete;
  WorkspaceLock& operator=(const WorkspaceLock&) = delete;
  ~WorkspaceLock() {
    context_.workspace_holder = std::thread::id();
    context_.workspace_lock.unlock();
  }

 private:
  kva_context& context_;
};

// The memory that one call works in: the caller's, or else the context's.
class Workspace {
 public:
  Workspace(kva_context& context, const kva_launch& launch, const Call& call)
      : data_(address_of("workspace", launch.workspace, call.backend.handles())),
        handle_(launch.workspace.handle) {
    const int64_t needed = call.plan.workspace_bytes;
    if (data_ == nullptr) {
      require(launch.workspace_bytes == 0, "workspace_bytes is ", launch.workspace_bytes,
              ", but the workspace's handle is null");
      borrow(context, needed);
      return;
    }
    if (launch.workspace_bytes < needed) {
      fail(KVA_WORKSPACE_TOO_SMALL, "workspace_bytes is ", launch.workspace_bytes,
           ", but this call needs ", needed, "; kva_plan_attention gives the size");
    }
    require_within("workspace", launch.workspace, {0, needed}, call.backend.handles());
    const View used = view_of_bytes("workspace", data_, needed);
    require_apart_from_inputs(used, call.problem);
    require_apart(used, {&call.problem.output, &call.problem.log_sum_exp});
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] void* handle() const { return handle_; }

 private:
  void borrow(kva_context& context, int64_t needed) {
    lock_.emplace(context);
    if (context.workspace_bytes < needed) {
      const int64_t bytes = context.backend->workspace_to_allocate(needed);
      context.workspace.reset();
      context.workspace_bytes = 0;
      context.workspace = context.backend->device().allocate(bytes);
      context.workspace_bytes = bytes;
    }
    handle_ = context.workspace.get();
    data_ = context.backend->device().address(handle_);
  }

  std::byte* data_;
  void* handle_;
  std::optional<WorkspaceLock> lock_;
};

}  // namespace

kva_status kva_plan_attention(kva_context* context, const kva_attention* attention,
                              kva_plan* plan) {
  return guarded([&] {
    const Call call(context, attention, Purpose::plan);
    const Target target = call.backend.target();
    kva_plan result{.workspace_bytes = call.plan.workspace_bytes,
                    .work_items = call.plan.items,
                    .key_splits = call.plan.key_splits};
    std::snprintf(result.kernel, sizeof result.kernel, "%s %s %s K=%s:%s V=%s:%s",
                  target.backend_name, target.variant, call.plan.engine,
                  call.problem.k.format->name, call.plan.key_arithmetic,
                  call.problem.v.format->name, call.plan.value_arithmetic);
    write_sized("plan", plan, result);
  });
}

kva_status kva_prepare_attention(kva_context* context, const kva_attention* attention,
                                 const kva_launch* launch) {
  return guarded([&] {
    const Call call(context, attention, Purpose::plan);
    const Workspace workspace(*context, read_launch(context, launch), call);
    call.backend.prepare(call.plan);
  });
}

kva_status kva_attend(kva_context* context, const kva_attention* attention,
                      const kva_launch* launch) {
  return guarded([&] {
    const Call call(context, attention, Purpose::run);
    const kva_launch how = read_launch(context, launch);
    const Workspace workspace(*context, how, call);
    const Execution execution{
        workspace.data(), how.queue, {how.cancelled, how.cancelled_user}, workspace.handle()};
    if (call.backend.run(call.problem, call.plan, execution) == Outcome::cancelled) {
      fail(KVA_CANCELLED, "the launch's callback cancelled attention");
    }
  });
}

kva_status kva_merge(kva_context* context, const kva_partials* partials, const kva_launch* launch) {
  return guarded([&] {
    void* queue = read_launch(context, launch).queue;
    merge(*context->backend, read_sized("partials", partials), queue);
  });
}

kva_status kva_encode(kva_context* context, const kva_tensor* values, const kva_tensor* cache,
                      const kva_launch* launch) {
  return guarded([&] {
    void* queue = read_launch(context, launch).queue;
    encode(*context->backend, non_null("values", values), non_null("cache", cache), queue);
  });
}

kva_status kva_decode(kva_context* context, const kva_tensor* cache, const kva_tensor* values,
                      const kva_launch* launch) {
  return guarded([&] {
    void* queue = read_launch(context, launch).queue;
    decode(*context->backend, non_null("cache", cache), non_null("values", values), queue);
  });
}

kva_status kva_rotate(kva_context* context, kva_rotation rotation, const kva_tensor* from,
                      const kva_tensor* to, const kva_launch* launch) {
  return guarded([&] {
    void* queue = read_launch(context, launch).queue;
    rotate(*context->backend, rotation, non_null("from", from), non_null("to", to), queue);
  });
}
