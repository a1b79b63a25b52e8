// A ggml backend that stands in for llama.cpp's CUDA, ROCm or Metal one, to test the plug-in
// against: a device of GPU type, with buffers that are not host memory, a queue that runs only when
// something waits for it, and room for an f16 copy of a quantized cache behind each attention node.
// The host's CPU backend does its arithmetic.
//
//   KVATTN_STAND_IN=CUDA|ROCm|MTL     its name
//   KVATTN_STAND_IN_BUFFERS=_Private  what the name of its buffers ends with
//   KVATTN_STAND_IN_DROPS=record|wait makes a mistake of that: its events, or its waits for them
#include <dlfcn.h>

#include <cstring>
#include <deque>
#include <memory>
#include <string>

#include "emulator.h"
#include "integrations/ggml/abi.h"

namespace kvattn::ggml {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

template <class Result = void, class... Arguments>
Result host(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name))(arguments...);
}

const std::string vendor = variable("KVATTN_STAND_IN");
const std::string device_name = vendor + "0";
const std::string buffer_name = device_name + variable("KVATTN_STAND_IN_BUFFERS");
const bool has_2d_copies = dlsym(RTLD_DEFAULT, "ggml_backend_tensor_set_2d_async") != nullptr;

simt::Driver& runtime() { return emulator::driver(vendor == "CUDA" ? "cuda" : "hip"); }

extern Device device;
extern Registry registry;

// ---- Buffers ----

// The leading fields of ggml's buffer. Releases with 2-D copies have two more slots.
template <int CopySlots>
struct Buffer {
  struct Functions {
    void (*free)(Buffer*);
    void* (*base)(Buffer*);
    void* initialise;
    void (*fill)(Buffer*, Tensor*, uint8_t value, size_t offset, size_t bytes);
    void (*set)(Buffer*, Tensor*, const void* data, size_t offset, size_t bytes);
    void (*get)(Buffer*, const Tensor*, void* data, size_t offset, size_t bytes);
    std::array<void*, CopySlots> copies;
    void (*clear)(Buffer*, uint8_t value);
    void* reset;
  } functions;
  BufferType* type;
  void* memory;
  size_t bytes;

  static void* create(BufferType* type, size_t bytes) {
    const Functions functions{
        .free = [](Buffer* self) { runtime().release(self->memory); },
        .base = [](Buffer* self) { return self->memory; },
        .fill = [](Buffer*, Tensor* tensor, uint8_t value, size_t offset,
                   size_t count) { std::memset(at(tensor, offset), value, count); },
        .set = [](Buffer*, Tensor* tensor, const void* data, size_t offset,
                  size_t count) { std::memcpy(at(tensor, offset), data, count); },
        .get = [](Buffer*, const Tensor* tensor, void* data, size_t offset,
                  size_t count) { std::memcpy(data, at(tensor, offset), count); },
        .clear = [](Buffer* self,
                    uint8_t value) { std::memset(self->memory, value, self->bytes); }};
    void* memory = std::aligned_alloc(128, round_up(static_cast<int64_t>(bytes) + 1, 128));
    return host<void*>("ggml_backend_buffer_init", type, functions, memory, bytes);
  }

  static std::byte* at(const Tensor* tensor, size_t offset) {
    return static_cast<std::byte*>(tensor->data) + offset;
  }
};

bool is_attention(const Tensor* node) {
  return std::string_view(host<const char*>("ggml_op_name", node->op)) == "FLASH_ATTN_EXT";
}

size_t bytes_for(BufferType* /*type*/, const Tensor* node) {
  auto bytes = host<size_t>("ggml_nbytes", node);
  for (int source = 1; is_attention(node) && source <= 2; ++source) {
    const Tensor* cache = node->sources[source];
    if (host<bool>("ggml_is_quantized", cache->type))
      bytes += 2 * host<int64_t>("ggml_nelements", cache);
  }
  return bytes;
}

BufferType buffer_type{
    .name = [](BufferType*) { return buffer_name.c_str(); },
    .allocate = has_2d_copies ? Buffer<3>::create : Buffer<1>::create,
    .alignment = [](BufferType*) -> size_t { return 128; },
    .bytes_for = bytes_for,
    .device = &device,
};

// Like ggml's own, it refuses K and V of different types.
bool supports_node(Device* /*device*/, const Tensor* node) {
  if (is_attention(node) && node->sources[1]->type != node->sources[2]->type) return false;
  return host<bool>("ggml_backend_dev_supports_op",
                    host<Device*>("ggml_backend_dev_by_type", DeviceType::cpu), node);
}

// ---- The backend ----

// The host may rebuild a graph while its work is still queued.
class GraphCopy {
 public:
  explicit GraphCopy(Graph* original) {
    const int count = host<int>("ggml_graph_n_nodes", original);
    const auto room = static_cast<size_t>(count) + 1;
    arena_ = host<Arena*>(
        "ggml_init",
        ArenaOptions{host<size_t>("ggml_graph_overhead_custom", room, false), nullptr, true});
    graph = host<Graph*>("ggml_new_graph_custom", arena_, room, false);
    for (int i = 0; i < count; ++i) {
      Tensor* node = copy(host<Tensor*>("ggml_graph_node", original, i));
      for (Tensor*& source : node->sources) source = source == nullptr ? nullptr : copy(source);
      host("ggml_graph_add_node", graph, node);
    }
  }
  GraphCopy(const GraphCopy&) = delete;
  GraphCopy& operator=(const GraphCopy&) = delete;
  ~GraphCopy() { host("ggml_free", arena_); }

  Graph* graph;

 private:
  struct WholeTensor {
    Tensor known;
    std::array<char, 64> name;
    void* extra;
    std::array<char, 8> padding;
  };

  Tensor* copy(const Tensor* tensor) {
    return &tensors_.emplace_back(*reinterpret_cast<const WholeTensor*>(tensor)).known;
  }

  Arena* arena_;
  std::deque<WholeTensor> tensors_;
};

// Hosts that export ggml_backend_tensor_set_2d_async have five copy slots, and older ones three.
template <int CopySlots>
struct BackendLayout {
  const Guid* guid;
  const char* (*name)(Backend*);
  void (*free)(Backend*);
  std::array<void*, CopySlots> async_copies;
  void* synchronize;
  std::array<void*, 4> graph_plans;
  ComputeGraph compute;
  std::array<void*, 2> events;
  void* optimize;
  Device* device;
  void* context;
};

struct StandIn {
  BackendLayout<5> slots{};
  void* queue = emulator::create_lazy_queue();
  Backend* cpu = nullptr;

  static StandIn& of(Backend* backend) { return *reinterpret_cast<StandIn*>(backend); }
};

Status compute(Backend* backend, Graph* graph) {
  emulator::enqueue(StandIn::of(backend).queue,
                    [cpu = StandIn::of(backend).cpu, copy = std::make_shared<GraphCopy>(graph)] {
                      host<Status>("ggml_backend_graph_compute", cpu, copy->graph);
                    });
  return Status::success;
}

// Without this, b7880 would read the logits at once, ahead of the queue.
void fetch_later(Backend* backend, const Tensor* tensor, void* data, size_t offset, size_t bytes) {
  const std::byte* from = static_cast<const std::byte*>(tensor->data) + offset;
  emulator::enqueue(StandIn::of(backend).queue, [=] { std::memcpy(data, from, bytes); });
}

void synchronize(Backend* backend) {
  if (runtime().synchronize(StandIn::of(backend).queue) == 0) return;
  std::fprintf(stderr, "stand-in: %s\n", runtime().explain(1));
  std::abort();
}

void record(Backend* backend, Event* event) {
  if (variable("KVATTN_STAND_IN_DROPS") != "record")
    runtime().signal(StandIn::of(backend).queue, event->native);
}

void wait(Backend* backend, Event* event) {
  if (variable("KVATTN_STAND_IN_DROPS") != "wait")
    runtime().wait(StandIn::of(backend).queue, event->native);
}

void free_backend(Backend* backend) {
  const std::unique_ptr<StandIn> own(&StandIn::of(backend));
  runtime().destroy_queue(own->queue);
  host("ggml_backend_free", own->cpu);
}

Backend* create_backend(Device* /*device*/, const char* /*options*/) {
  static constexpr Guid kGuid{'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};
  auto* own = new StandIn;
  // Past the plug-in, which would take over this backend's attention too.
  auto* cpu = host<Device*>("ggml_backend_dev_by_type", DeviceType::cpu);
  own->cpu = cpu->create_backend(cpu, nullptr);
  reinterpret_cast<SetThreads>(cpu->registry->function(cpu->registry, kSetThreads))(own->cpu, 2);
  const auto fill = [](auto& slots) {
    slots.guid = &kGuid;
    slots.name = [](Backend*) { return device_name.c_str(); };
    slots.free = free_backend;
    slots.async_copies[1] = reinterpret_cast<void*>(fetch_later);
    slots.synchronize = reinterpret_cast<void*>(synchronize);
    slots.compute = compute;
    slots.events = {reinterpret_cast<void*>(record), reinterpret_cast<void*>(wait)};
    slots.device = &device;
  };
  has_2d_copies ? fill(own->slots) : fill(reinterpret_cast<BackendLayout<3>&>(own->slots));
  return reinterpret_cast<Backend*>(own);
}

Event* new_event(Device* /*device*/) { return new Event{&device, emulator::create_event()}; }

void free_event(Device* /*device*/, Event* event) {
  emulator::destroy_event(event->native);
  delete event;
}

constexpr size_t kMemory = size_t{8} << 30;

void describe(Device* /*device*/, DeviceProperties* properties) {
  const DeviceProperties known{device_name.c_str(), "stand-in", kMemory, kMemory, DeviceType::gpu};
  std::memcpy(properties, &known,
              offsetof(DeviceProperties, capabilities) + sizeof known.capabilities);
}

Device device{
    .name = [](Device*) { return device_name.c_str(); },
    .description = [](Device*) { return "stand-in"; },
    .memory = [](Device*, size_t* free_bytes,
                 size_t* total_bytes) { *free_bytes = *total_bytes = kMemory; },
    .type = [](Device*) { return DeviceType::gpu; },
    .properties = describe,
    .create_backend = create_backend,
    .buffer_type = [](Device*) { return &buffer_type; },
    .supports_node = supports_node,
    .supports_buffer_type = [](Device*, BufferType* type) { return type == &buffer_type; },
    .events = {reinterpret_cast<void*>(new_event), reinterpret_cast<void*>(free_event)},
    .registry = &registry,
};

Registry registry{
    .api_version = 2,
    .name = [](Registry*) { return vendor.c_str(); },
    .device_count = [](Registry*) -> size_t { return 1; },
    .device = [](Registry*, size_t) { return &device; },
};

}  // namespace

extern "C" KVA_API Registry* ggml_backend_init() { return &registry; }

}  // namespace kvattn::ggml
