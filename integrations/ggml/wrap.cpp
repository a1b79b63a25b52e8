// The way in for a preloaded plug-in. It stands in for the function that creates backends, and
// gives each backend a new "compute graph" that takes over the attention nodes. The
// host's scheduler sees no change, so its default flags work.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "claims.h"
#include "gpu_takeover.h"
#include "report.h"

namespace kvattn::ggml {
namespace {

struct Wrapped {
  std::unique_ptr<Interceptor> takeover;
  ComputeGraph compute;  // the host's own
  void (*free)(Backend*);
};

// A host's backend has no room for our state.
struct Wrappings {
  std::mutex lock;
  std::map<Backend*, Wrapped> backends;
  Registry* registry = nullptr;
  void* (*host_function_named)(Registry*, const char*) = nullptr;

  Wrapped* find(Backend* backend) {
    const std::lock_guard guard(lock);
    const auto found = backends.find(backend);
    return found == backends.end() ? nullptr : &found->second;
  }

  template <class Function>
  Function host_function(const char* name) const {
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): set before any caller is installed
    return reinterpret_cast<Function>(host_function_named(registry, name));
  }
};

Wrappings& wrappings() {
  static Wrappings& all = *new Wrappings;  // never destroyed: hosts free backends as they exit
  return all;
}

Status compute(Backend* backend, Graph* graph) {
  report_progress(progress::kSawGraph);
  const Wrapped& wrapped = *wrappings().find(backend);
  return wrapped.takeover->compute(wrapped.compute, backend, graph);
}

void free_backend(Backend* backend) {
  std::unique_lock guard(wrappings().lock);
  const auto entry = wrappings().backends.extract(backend);
  guard.unlock();
  entry.mapped().free(backend);
}

void set_abort_callback(Backend* backend, AbortCallback callback, void* argument) {
  wrappings().host_function<SetAbortCallback>(kSetAbortCallback)(backend, callback, argument);
  if (const Wrapped* wrapped = wrappings().find(backend))
    wrapped->takeover->set_abort_callback(callback, argument);
}

// A backend's abort callback is private, so we listen as it is set.
void* function_named(Registry* /*registry*/, const char* name) {
  void* function = wrappings().host_function<void*>(name);
  if (function == nullptr) return nullptr;
  if (std::strcmp(name, kSetAbortCallback) == 0) return reinterpret_cast<void*>(set_abort_callback);
  return function;
}

void check_layout(const Host& host, Device* device, Backend* backend) {
  if (uses_another_ggml(*device)) throw std::runtime_error("it has a second copy of ggml");
  host.with_layout(backend, [&](const auto& slots) {
    if (host.registry_of(device)->api_version != kApiVersion || slots.device != device ||
        slots.compute == nullptr) {
      throw std::runtime_error("its ggml has an unknown backend layout");
    }
  });
}

void install(const Host& host, Backend* backend, std::unique_ptr<Interceptor> takeover) {
  const std::lock_guard guard(wrappings().lock);
  host.with_layout(backend, [&](auto& slots) {
    wrappings().backends[backend] = {std::move(takeover), slots.compute, slots.head.free};
    slots.compute = compute;
    slots.head.free = free_backend;
  });
  report_progress(progress::kWrapped);
}

void listen_to(Registry* registry) {
  Wrappings& all = wrappings();
  const std::lock_guard guard(all.lock);
  if (all.registry == nullptr) {
    all.registry = registry;
    all.host_function_named = std::exchange(registry->function, function_named);
  }
  if (all.registry != registry) throw std::runtime_error("it has a second CPU backend");
}

void wrap_cpu(const Host& host, Device* device, Backend* backend) {
  try {
    check_layout(host, device, backend);
    std::unique_ptr<Takeover> takeover = Takeover::create();
    if (!takeover) return;
    listen_to(host.registry_of(device));
    install(host, backend, std::move(takeover));
  } catch (const std::exception& error) {
    report_declined("this program", error.what());
  }
}

// False if the backend must not be used.
bool wrap_gpu(const Host& host, Device* device, Backend* backend) {
  try {
    check_layout(host, device, backend);
    install(host, backend, std::make_unique<GpuTakeover>(host, device));
    return true;
  } catch (const std::exception& error) {
    if (leave_to_host(device)) {
      report_declined("a GPU", error.what());
      return true;
    }
    say_once(error.what());
    return false;
  }
}

}  // namespace

extern "C" KVA_API Backend* ggml_backend_dev_init(Device* device, const char* options) {
  // A ggml that we cannot find must work all the same, and its function does no more than this.
  const auto own = reinterpret_cast<decltype(device->create_backend)>(
      find_host_function("ggml_backend_dev_init"));
  Backend* backend = (own != nullptr ? own : device->create_backend)(device, options);
  const Host* host = Host::get();
  if (backend == nullptr || host == nullptr) return backend;
  const DeviceType type = host->device_type(device);
  if (type == DeviceType::cpu) wrap_cpu(*host, device, backend);
  const bool is_gpu = type == DeviceType::gpu || type == DeviceType::integrated_gpu;
  if (is_gpu && gpu_is_wanted() && !wrap_gpu(*host, device, backend)) {
    backend->free(backend);
    return nullptr;
  }
  return backend;
}

}  // namespace kvattn::ggml
