// Entry points that list targets and manage contexts.
#include "api/context.h"

#include "api/boundary.h"
#include "backends/cpu/backend.h"
#include "backends/cpu/processor.h"
#include "backends/metal/backend.h"
#include "backends/simt/backend.h"
#include "backends/vulkan/backend.h"
#include "reference/reference.h"

using namespace kvattn;

namespace {

constexpr int kMaxThreads = 1024;

// A directory of src/backends/, and the backends that it serves.
struct Provider {
  kva_backend first, last;
  int (*target_count)();
  Target (*target)(int index);
  int (*device_count)(kva_backend backend);
  DeviceListing (*device)(kva_backend backend, int index);
  std::unique_ptr<Backend> (*create)(const kva_context_options& options);
};

int just_one(auto... /*arguments*/) { return 1; }

DeviceListing processor(kva_backend /*backend*/, int /*index*/) {
  static const std::string name = cpu::processor_name();
  return {name.c_str()};
}

// In the order in which targets are listed.
constexpr std::array<Provider, 5> kProviders{{
    {KVA_BACKEND_CPU, KVA_BACKEND_CPU, cpu::target_count, cpu::target, just_one, processor,
     cpu::create},
    {KVA_BACKEND_CUDA, KVA_BACKEND_HIP, simt::target_count, simt::target, simt::device_count,
     simt::list_device, simt::create},
    {KVA_BACKEND_VULKAN, KVA_BACKEND_VULKAN, vulkan::target_count, vulkan::target,
     [](kva_backend) { return vulkan::device_count(); },
     [](kva_backend, int index) { return vulkan::list_device(index); }, vulkan::create},
    {KVA_BACKEND_METAL, KVA_BACKEND_METAL, just_one, [](int) { return metal::target(); },
     [](kva_backend) { return metal::device_count(); },
     [](kva_backend, int) { return metal::list_device(); }, metal::create},
    {KVA_BACKEND_REFERENCE, KVA_BACKEND_REFERENCE, just_one, [](int) { return reference::kTarget; },
     just_one, processor, reference::create},
}};

const Provider& provider_of(kva_backend backend) {
  for (const Provider& provider : kProviders) {
    if (backend >= provider.first && backend <= provider.last) return provider;
  }
  fail(KVA_UNSUPPORTED, "backend is ", backend,
       "; this build has KVA_BACKEND_CPU, _REFERENCE, _CUDA, _HIP, _VULKAN and _METAL");
}

std::unique_ptr<Backend> create_backend(const kva_context_options& options) {
  const Provider& provider = provider_of(options.backend);
  require(options.vulkan == nullptr || options.backend == KVA_BACKEND_VULKAN,
          "vulkan is given, but backend is ", options.backend, ", not KVA_BACKEND_VULKAN");
  require(options.device == 0 || provider.device != processor, "device is ", options.device,
          ", but this backend has only device 0");
  return provider.create(options);
}

Target target_at(int index) {
  const auto* provider = kProviders.begin();
  for (; index >= provider->target_count(); ++provider) index -= provider->target_count();
  return provider->target(index);
}

int count_devices(kva_backend backend) { return provider_of(backend).device_count(backend); }

void set_threads(kva_context& context, int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, "; it must be from 1 to ",
          kMaxThreads, ", or 0 for the default");
  context.threads = std::min(context.backend->threads_for(threads), kMaxThreads);
}

}  // namespace

int32_t kva_target_count() {
  int count = 0;
  for (const Provider& provider : kProviders) count += provider.target_count();
  return count;
}

kva_status kva_device_count(kva_backend backend, int32_t* count) {
  return guarded([&] { non_null("count", count) = count_devices(backend); });
}

kva_status kva_device_describe(kva_backend backend, int32_t index, kva_device_info* info) {
  return guarded([&] {
    require(index >= 0 && index < count_devices(backend), "index is ", index,
            ", but the backend has ", count_devices(backend), " devices");
    const DeviceListing device = provider_of(backend).device(backend, index);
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
                 .device = target.device,
                 .backend_name = target.backend_name,
                 .variant = target.variant,
                 .unavailable = target.unavailable});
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
                 .disabled_kernels = backend.disabled_kernels(),
                 .workspace_bytes = context->workspace_bytes,
                 .memory = backend.device().memory(),
                 .reads_host_memory = backend.device().reads_host_memory() ? 1 : 0});
  });
}

kva_status kva_context_set_threads(kva_context* context, int32_t threads) {
  return guarded([&] { set_threads(non_null("context", context), threads); });
}
