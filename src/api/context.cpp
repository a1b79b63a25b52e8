// Entry points that list targets and manage contexts.
#include "api/context.h"

#include "api/boundary.h"
#include "backends/cpu/backend.h"
#include "backends/metal/backend.h"
#include "backends/simt/backend.h"
#include "backends/vulkan/backend.h"
#include "reference/reference.h"

using namespace kvattn;

namespace {

constexpr int kMaxThreads = 1024;

bool is_simt(kva_backend backend) {
  return backend == KVA_BACKEND_CUDA || backend == KVA_BACKEND_HIP;
}

void require_known(kva_backend backend) {
  if (backend >= KVA_BACKEND_CPU && backend <= KVA_BACKEND_METAL) return;
  fail(KVA_UNSUPPORTED, "backend is ", backend,
       "; this build has KVA_BACKEND_CPU, _REFERENCE, _CUDA, _HIP, _VULKAN and _METAL");
}

std::unique_ptr<Backend> create_backend(const kva_context_options& options) {
  require_known(options.backend);
  if (options.backend == KVA_BACKEND_VULKAN) return vulkan::create(options);
  require(options.vulkan == nullptr, "vulkan is given, but backend is ", options.backend,
          ", not KVA_BACKEND_VULKAN");
  if (is_simt(options.backend)) return simt::create(options);
  if (options.backend == KVA_BACKEND_METAL) return metal::create(options);
  require(options.device == 0, "device is ", options.device,
          ", but this backend has only device 0");
  return options.backend == KVA_BACKEND_CPU ? cpu::create(options) : reference::create(options);
}

Target target_at(int index) {
  if (index < cpu::target_count()) return cpu::target(index);
  index -= cpu::target_count();
  if (index < simt::target_count()) return simt::target(index);
  index -= simt::target_count();
  if (index < vulkan::target_count()) return vulkan::target(index);
  return index == vulkan::target_count() ? metal::target() : reference::kTarget;
}

int count_devices(kva_backend backend) {
  require_known(backend);
  if (backend == KVA_BACKEND_VULKAN) return vulkan::device_count();
  if (backend == KVA_BACKEND_METAL) return metal::device_count();
  return is_simt(backend) ? simt::device_count(backend) : 1;
}

DeviceListing list_device(kva_backend backend, int index) {
  if (backend == KVA_BACKEND_VULKAN) return vulkan::list_device(index);
  if (backend == KVA_BACKEND_METAL) return metal::list_device();
  if (is_simt(backend)) return simt::list_device(backend, index);
  static const std::string processor = cpu::create({.variant = "portable"})->device_name();
  return {processor.c_str()};
}

void set_threads(kva_context& context, int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, "; it must be from 1 to ",
          kMaxThreads, ", or 0 for the default");
  context.threads = std::min(context.backend->threads_for(threads), kMaxThreads);
}

}  // namespace

int32_t kva_target_count() {
  constexpr int kMetalAndReference = 2;
  return cpu::target_count() + simt::target_count() + vulkan::target_count() + kMetalAndReference;
}

kva_status kva_device_count(kva_backend backend, int32_t* count) {
  return guarded([&] { non_null("count", count) = count_devices(backend); });
}

kva_status kva_device_describe(kva_backend backend, int32_t index, kva_device_info* info) {
  return guarded([&] {
    require(index >= 0 && index < count_devices(backend), "index is ", index,
            ", but the backend has ", count_devices(backend), " devices");
    const DeviceListing device = list_device(backend, index);
    write_sized("info", info,
                {.name = device.name,
                 .unavailable = device.unavailable,
                 .is_software = device.is_software ? 1 : 0});
  });
}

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
    auto given = read_optional("options", options);
    const auto engine = read_optional("vulkan", given.vulkan);
    if (given.vulkan != nullptr) given.vulkan = &engine;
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
