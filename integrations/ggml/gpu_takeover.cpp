#include "gpu_takeover.h"

#include <charconv>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "libraries.h"
#include "report.h"

namespace kvattn::ggml {
namespace {

struct Claim {
  std::unique_ptr<Attention> judge;
  decltype(Device::supports_node) host_supports;
  decltype(BufferType::bytes_for) host_bytes_for;
  size_t (*plain_bytes)(const Tensor*) = HostFunction("ggml_nbytes");

  [[nodiscard]] bool takes(const Tensor& node) const {
    return judge->host().is_attention(node) && judge->accepts(node);
  }
};

// Never destroyed, like the host's devices.
std::mutex& claims_lock = *new std::mutex;
auto& claims = *new std::map<Device*, Claim>;
auto& declined_devices = *new std::set<Device*>;
// Those that were last sized without room for the host's f16 copy.
auto& shrunk_nodes = *new std::set<const Tensor*>;

const Claim* claim_on(Device* device) {
  const std::lock_guard guard(claims_lock);
  const auto found = claims.find(device);
  return found == claims.end() ? nullptr : &found->second;
}

bool supports_node(Device* device, const Tensor* node) {
  const Claim& claim = *claim_on(device);
  return claim.takes(*node) || claim.host_supports(device, node);
}

size_t bytes_for(BufferType* type, const Tensor* node) {
  const Claim& claim = *claim_on(type->device);
  if (!claim.judge->host().is_attention(*node)) return claim.host_bytes_for(type, node);
  const bool ours = claim.takes(*node);
  const size_t bytes = ours ? claim.plain_bytes(node) : claim.host_bytes_for(type, node);
  const std::lock_guard guard(claims_lock);
  if (ours) {
    shrunk_nodes.insert(node);
  } else {
    shrunk_nodes.erase(node);
  }
  return bytes;
}

// A kernel may be disabled after its node was sized. The host would then write past that node.
void require_room_for_host(const Tensor& node) {
  const std::lock_guard guard(claims_lock);
  if (shrunk_nodes.contains(&node))
    throw std::runtime_error("a node that was planned for kvattn can no longer run; drop --gpu");
}

// An event of one HIP runtime means nothing to another. CUDA's belong to the driver.
void require_one_hip_runtime() {
  const std::vector<std::string> paths = loaded_libraries("libamdhip64");
  if (paths.size() > 1) {
    throw std::runtime_error("both " + paths[0] + " and " + paths[1] +
                             " are loaded; build kvattn with the host's ROCm (set ROCM_PATH)");
  }
}

// Loads a kernel and takes the workspace, while a failure can still leave the device to the host.
void warm_up(const kva::Context& context) {
  kva_tensor row = kva::tensor(nullptr, KVA_FORMAT_F16, {.size = 64});
  row.data.memory = KVA_MEMORY_DEVICE;
  context.prepare(kva::attention(row, row, row, row));
}

// The host names its devices after their ordinals: CUDA0, ROCm1.
kva_context_options options_for(const Host& host, Device* device) {
  Registry* registry = host.registry_of(device);
  const std::string vendor = registry->name(registry);
  const std::string_view name = device->name(device);
  auto options = kva::make<kva_context_options>();
  options.backend = vendor == "CUDA" ? KVA_BACKEND_CUDA : KVA_BACKEND_HIP;
  if ((vendor != "CUDA" && vendor != "ROCm") || !name.starts_with(vendor) ||
      std::from_chars(name.begin() + vendor.size(), name.end(), options.device).ptr != name.end()) {
    throw std::runtime_error(std::string(name) + " is neither a CUDA nor a ROCm device");
  }
  if (variable("GGML_CUDA_GRAPH_OPT") == "1")
    throw std::runtime_error("GGML_CUDA_GRAPH_OPT=1 spreads the host's work over several streams");
  if (!variable("GGML_CUDA_DEVICES").empty())
    throw std::runtime_error("GGML_CUDA_DEVICES renumbers the devices");
  if (device->buffer_type(device)->device != device)
    throw std::runtime_error("its ggml has an unknown layout of buffer types");
  return options;
}

}  // namespace

bool gpu_is_wanted() { return variable(progress::kGpuVariable) == "1"; }

bool leave_to_host(Device* device) {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device)) return false;
  declined_devices.insert(device);
  return true;
}

GpuTakeover::GpuTakeover(const Host& host, Device* device)
    : host_(host),
      device_(device),
      options_(options_for(host, device)),
      attention_(std::make_unique<Attention>(host, options_, KVA_MEMORY_DEVICE)),
      queue_(attention_->context()),
      ready_(new_event()),
      done_(new_event()) {
  if (options_.backend == KVA_BACKEND_HIP) require_one_hip_runtime();
  warm_up(attention_->context());
}

GpuTakeover::OwnedEvent GpuTakeover::new_event() const {
  Event* (*const create)(Device*) = HostFunction("ggml_backend_event_new");
  void (*const destroy)(Event*) = HostFunction("ggml_backend_event_free");
  OwnedEvent event(create(device_), destroy);
  if (!event || event->device != device_) throw std::runtime_error("it has no events");
  return event;
}

void GpuTakeover::claim_device() {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device_)) return;
  if (declined_devices.contains(device_))
    throw std::runtime_error("an earlier backend of this device was left to the host");
  BufferType* type = device_->buffer_type(device_);
  claims.emplace(device_, Claim{std::make_unique<Attention>(host_, options_, KVA_MEMORY_DEVICE),
                                device_->supports_node, type->bytes_for});
  device_->supports_node = supports_node;
  if (type->bytes_for != nullptr) type->bytes_for = bytes_for;
}

void GpuTakeover::attend(Backend* backend, const Tensor& node) const {
  record_(ready_.get(), backend);
  queue_.wait(ready_->native);
  attention_->enqueue(node, queue_.get());
  queue_.signal(done_->native);
  wait_(backend, done_.get());
}

Status GpuTakeover::compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept {
  const auto compute_piece = [&](int first, int end) {
    if (first == end) return Status::success;
    GraphView piece = view_graph_(graph, first, end);
    return host_compute(backend, reinterpret_cast<Graph*>(&piece));
  };
  try {
    const Claim& claim = *claim_on(device_);
    const int count = host_.node_count(graph);
    int first = 0;
    for (int i = 0; i < count; ++i) {
      const Tensor& node = *host_.node_at(graph, i);
      if (!host_.needs_result(node) || !host_.is_attention(node)) continue;
      if (!claim.takes(node)) {
        require_room_for_host(node);
        continue;
      }
      if (const Status status = compute_piece(first, i); status != Status::success) return status;
      attend(backend, node);
      first = i + 1;
    }
    return first == 0 ? host_compute(backend, graph) : compute_piece(first, count);
  } catch (const std::exception& error) {
    say_once(error.what());
    return Status::failed;
  }
}

}  // namespace kvattn::ggml
