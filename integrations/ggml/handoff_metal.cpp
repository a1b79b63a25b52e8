// On Metal the host's queue, buffers and events are all private. So we wrap the memory of its
// shared buffers in buffers of our own, and each side waits until the other has finished.
#include "handoff.h"

namespace kvattn::ggml {
namespace {

constexpr kva_context_options kOptions{sizeof kOptions, KVA_BACKEND_METAL};

// Never destroyed, like the host's devices.
ImportRoute& route() {
  static ImportRoute& one = *new ImportRoute(kOptions);
  return one;
}

// Wraps a function that makes buffers, to drop the route's imports: a new buffer may get the
// address of a freed one. The function that frees buffers cannot be wrapped instead, since the host
// recognises its own buffers by that function's address.
template <class Result, class... Arguments>
void forget_imports_at(Result (*&slot)(Arguments...)) {
  static Result (*host_function)(Arguments...) = nullptr;
  const auto ours = +[](Arguments... arguments) {
    route().forget_imports();  // which gives freed pages back first
    const Result made = host_function(arguments...);
    route().forget_imports();  // another thread may have used and freed a buffer meanwhile
    return made;
  };
  static std::mutex lock;
  const std::lock_guard guard(lock);
  if (slot == nullptr || slot == ours) return;
  if (host_function == nullptr) host_function = slot;
  if (slot != host_function)
    throw std::runtime_error("its Metal devices make buffers in different ways");
  slot = ours;
}

// The tensors of a private buffer have made-up addresses.
void require_shared(std::string_view buffer_name) {
  if (buffer_name.ends_with("_Private"))
    throw std::runtime_error(std::string(buffer_name) + " buffers are not in shared memory");
}

class SharedMemoryHandoff final : public Handoff {
 public:
  SharedMemoryHandoff(const Host& host, Device* device)
      : attention_(host, kOptions, KVA_MEMORY_METAL) {
    BufferType* type = device->buffer_type(device);
    require_shared(type->name(type));
    forget_imports_at(type->allocate);
    forget_imports_at(device->buffer_from_pointer);
  }
  SharedMemoryHandoff(const SharedMemoryHandoff&) = delete;
  SharedMemoryHandoff& operator=(const SharedMemoryHandoff&) = delete;
  // An import keeps its pages from the system, even once the host has freed them.
  ~SharedMemoryHandoff() override { route_.forget_imports(); }

  [[nodiscard]] const kva::Context& context() const override { return route_.context(); }
  [[nodiscard]] std::unique_ptr<Attention> new_attention() const override {
    return std::make_unique<Attention>(attention_.host(), kOptions, KVA_MEMORY_METAL);
  }

  void attend(Backend* backend, const Tensor& node) override {
    require_shared(buffer_name_(node.buffer));
    for (const Tensor* source : node.sources) {
      if (source != nullptr) require_shared(buffer_name_(source->buffer));
    }
    synchronize_(backend);
    attention_.compute_imported(node, route_);
  }

 private:
  ImportRoute& route_ = route();
  Attention attention_;

  const char* (*buffer_name_)(Buffer*) = HostFunction("ggml_backend_buffer_name");
  void (*synchronize_)(Backend*) = HostFunction("ggml_backend_synchronize");
};

}  // namespace

std::unique_ptr<Handoff> metal_handoff(const Host& host, Device* device) {
  return std::make_unique<SharedMemoryHandoff>(host, device);
}

}  // namespace kvattn::ggml
