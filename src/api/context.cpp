// Entry points that list targets and manage contexts.
#include "api/context.h"

#include "api/boundary.h"
#include "backends/cpu/backend.h"
#include "backends/simt/backend.h"
#include "reference/reference.h"

using namespace kvattn;

namespace {

constexpr int kMaxThreads = 1024;

std::unique_ptr<Backend> create_backend(const kva_context_options& options) {
  if (options.backend == KVA_BACKEND_CUDA || options.backend == KVA_BACKEND_HIP)
    return simt::create(options);
  require(options.device == 0, "device is ", options.device,
          ", but this backend has only device 0");
  switch (options.backend) {
    case KVA_BACKEND_CPU: return cpu::create(options);
    case KVA_BACKEND_REFERENCE: return reference::create(options);
    default:
      fail(KVA_UNSUPPORTED, "backend is ", options.backend,
           "; this build has KVA_BACKEND_CPU, _REFERENCE, _CUDA and _HIP");
  }
}

Target target_at(int index) {
  if (index < cpu::target_count()) return cpu::target(index);
  index -= cpu::target_count();
  return index < simt::target_count() ? simt::target(index) : reference::kTarget;
}

void set_threads(kva_context& context, int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, "; it must be from 1 to ",
          kMaxThreads, ", or 0 for the default");
  context.threads = std::min(context.backend->threads_for(threads), kMaxThreads);
}

}  // namespace

int32_t kva_target_count() { return cpu::target_count() + simt::target_count() + 1; }

kva_status kva_target_describe(int32_t index, kva_target_info* info) {
  return guarded([&] {
    require(index >= 0 && index < kva_target_count(), "index is ", index, ", but there are ",
            kva_target_count(), " targets");
    const Target target = target_at(index);
    write_sized("info", info,
                {.backend = target.backend,
                 .backend_name = target.backend_name,
                 .variant = target.variant,
                 .unavailable = target.unavailable,
                 .device = target.device});
  });
}

kva_status kva_context_create(const kva_context_options* options, kva_context** context) {
  return guarded([&] {
    kva_context*& result = non_null("context", context);
    const auto given = read_optional("options", options);
    auto created = std::make_unique<kva_context>();
    created->backend = create_backend(given);
    set_threads(*created, given.threads);
    result = created.release();
  });
}

void kva_context_destroy(kva_context* context) { delete context; }

kva_status kva_context_describe(kva_context* context, kva_context_info* info) {
  return guarded([&] {
    const Backend& backend = *non_null("context", context).backend;
    const Target target = backend.target();
    write_sized("info", info,
                {.backend = target.backend,
                 .backend_name = target.backend_name,
                 .variant = target.variant,
                 .device_name = backend.device_name(),
                 .threads = context->threads,
                 .workspace_bytes = context->workspace_bytes,
                 .memory = backend.device().memory(),
                 .reads_host_memory = backend.device().reads_host_memory() ? 1 : 0,
                 .disabled_kernels = backend.disabled_kernels()});
  });
}

kva_status kva_context_set_threads(kva_context* context, int32_t threads) {
  return guarded([&] { set_threads(non_null("context", context), threads); });
}
