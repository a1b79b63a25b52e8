// Hooks into the host through ggml's own extension point: as an accelerator that works in the CPU's
// buffers.
#include <atomic>
#include <cstring>
#include <new>

#include "attention.h"
#include "ollama.h"
#include "report.h"

namespace kvattn::ggml::accelerator {
namespace {

constexpr const char* kName = "kvattn";
constexpr const char* kDescription = "Flash attention that reads any KV cache format in place";
constexpr Guid kGuid{0x6B, 0x76, 0x61, 0x74, 0x74, 0x6E, 0x4D, 0x1C,
                     0x9A, 0x35, 0xE2, 0x70, 0x0B, 0xC8, 0x57, 0xF3};

// Answers the scheduler's questions. Null if we declined the host.
const Attention* judge() {
  static const Attention* const attention = Attention::create().release();
  return attention;
}

// Every OpenMP runtime has GCC's entry point.
using StartTeam = void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);

void run_on_team(void* start_team, int32_t count, void (*task)(void*, int32_t), void* argument) {
  std::atomic<int32_t> next{0};  // the team may be smaller than we ask
  auto work = [&] {
    for (int32_t i = next++; i < count; i = next++) task(argument, i);
  };
  reinterpret_cast<StartTeam>(start_team)(
      [](void* erased) { (*static_cast<decltype(work)*>(erased))(); }, &work, count, 0);
}

// A host's OpenMP threads spin between its pieces of a graph, so we run on those. The plug-in links
// no runtime of its own, since loading one may pin a program that merely inherits the preload.
std::unique_ptr<Attention> attention_on_host_threads() {
  void* start_team = find_cpu_backend_function("GOMP_parallel");
  return Attention::create(start_team != nullptr ? run_on_team : nullptr, start_team);
}

struct OwnBackend {
  std::array<void*, kMaxSlots> slots{};  // the host sees only these
  std::unique_ptr<Attention> attention = attention_on_host_threads();

  static OwnBackend* from(Backend* backend) { return reinterpret_cast<OwnBackend*>(backend); }
};

Status compute(Backend* backend, Graph* graph) {
  Attention& attention = *OwnBackend::from(backend)->attention;
  const Host& host = attention.host();
  for (int i = 0; i < host.node_count(graph); ++i) {
    const Tensor& node = *host.node_at(graph, i);
    if (host.is_view(node) || !host.needs_result(node)) continue;
    const Status status = host.is_attention(node) ? attention.compute(node) : Status::failed;
    if (status != Status::success) return status;
  }
  return Status::success;
}

Backend* create_backend(Device* device, const char* /*options*/) {
  std::unique_ptr<OwnBackend> own(new (std::nothrow) OwnBackend);
  if (!own || !own->attention) return nullptr;
  const BackendSlots& slots = own->attention->host().backend_slots;
  slots.guid.in(own.get()) = &kGuid;
  slots.name.in(own.get()) = [](Backend*) { return kName; };
  slots.free.in(own.get()) = [](Backend* backend) { delete OwnBackend::from(backend); };
  slots.compute.in(own.get()) = compute;
  slots.device.in(own.get()) = device;
  return reinterpret_cast<Backend*>(own.release());
}

// Views are accepted because test-backend-ops skips a case unless all its tensors are.
bool supports_node(Device* /*device*/, const Tensor* node) {
  const Host& host = judge()->host();
  return host.is_attention(*node) ? judge()->accepts(*node) : host.is_view(*node);
}

void describe(Device* /*device*/, DeviceProperties* properties) {
  const DeviceProperties known{
      .name = kName, .description = kDescription, .type = DeviceType::accelerator};
  // Without the struct's padding, where later releases keep more flags.
  std::memcpy(properties, &known,
              offsetof(DeviceProperties, capabilities) + sizeof known.capabilities);
}

void* function_named(Registry* /*registry*/, const char* name) {
  const SetThreads set_threads = [](Backend* backend, int threads) {
    OwnBackend::from(backend)->attention->set_threads(threads);
  };
  const SetAbortCallback set_abort_callback = [](Backend* backend, AbortCallback callback,
                                                 void* argument) {
    OwnBackend::from(backend)->attention->set_abort_callback(callback, argument);
  };
  if (std::strcmp(name, kSetThreads) == 0) return reinterpret_cast<void*>(set_threads);
  if (std::strcmp(name, kSetAbortCallback) == 0) return reinterpret_cast<void*>(set_abort_callback);
  return nullptr;
}

extern Registry registry;

Device device{
    .name = [](Device*) { return kName; },
    .description = [](Device*) { return kDescription; },
    .memory = [](Device*, size_t* free_bytes,
                 size_t* total_bytes) { *free_bytes = *total_bytes = 0; },
    .type = [](Device*) { return DeviceType::accelerator; },
    .properties = describe,
    .create_backend = create_backend,
    .buffer_type = [](Device*) { return judge()->host().cpu_buffer_type(); },
    .supports_node = supports_node,
    .supports_buffer_type = [](Device*,
                               BufferType* type) { return judge()->host().is_host_memory(type); },
    .registry = &registry,
};

Registry registry{
    .name = [](Registry*) { return kName; },
    .device_count = [](Registry*) -> size_t { return 1; },
    .device = [](Registry*, size_t) { return &device; },
    .function = function_named,
};

// ggml's loader refuses a backend API version other than its own. If no loaded backend shows which
// that is, we look for a function that came with version 3.
int host_api_version() {
  if (void* cpu_registry = find_cpu_backend_function("ggml_backend_cpu_reg"))
    return reinterpret_cast<Registry* (*)()>(cpu_registry)()->api_version;
  return find_host_function("ggml_backend_buft_alloc_buffer_n") != nullptr ? 3 : 2;
}

}  // namespace

extern "C" KVA_API Registry* ggml_backend_init() {
  if (is_in_ollama()) return wrap_ollama();
  if (judge() == nullptr) return nullptr;
  try {
    check_device_layout();
    registry.api_version = host_api_version();
    return &registry;
  } catch (const std::exception& error) {
    report_declined("this program", error.what());
    return nullptr;
  }
}

}  // namespace kvattn::ggml::accelerator
