#include "gpu_takeover.h"

#include <map>
#include <mutex>
#include <set>
#include <utility>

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

// Loads a kernel and takes the workspace, while a failure can still leave the device to the host.
void warm_up(const kva::Context& context) {
  kva_tensor row = kva::tensor(nullptr, KVA_FORMAT_F16, {.size = 64});
  row.data.memory = context.info().memory;
  context.prepare(kva::attention(row, row, row, row));
}

std::unique_ptr<Handoff> handoff_for(const Host& host, Device* device) {
  if (device->buffer_type(device)->device != device)
    throw std::runtime_error("its ggml has an unknown layout of buffer types");
  Registry* registry = host.registry_of(device);
  const std::string vendor = registry->name(registry);
  if (vendor == "CUDA" || vendor == "ROCm") return cuda_handoff(host, device, vendor);
  if (vendor == "MTL" || vendor == "Metal") return metal_handoff(host, device);
  throw std::runtime_error(std::string(device->name(device)) + " is no CUDA, ROCm or Metal device");
}

}  // namespace

bool gpu_is_wanted() {
  try {
    return Settings::from_environment().takes_gpus;
  } catch (const std::exception& error) {
    report_declined("this program", error.what());
    return false;
  }
}

bool leave_to_host(Device* device) {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device)) return false;
  declined_devices.insert(device);
  return true;
}

GpuTakeover::GpuTakeover(const Host& host, Device* device)
    : host_(host), device_(device), handoff_(handoff_for(host, device)) {
  warm_up(handoff_->context());
}

void GpuTakeover::claim_device() {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device_)) return;
  if (declined_devices.contains(device_))
    throw std::runtime_error("an earlier backend of this device was left to the host");
  BufferType* type = device_->buffer_type(device_);
  claims.emplace(device_,
                 Claim{handoff_->new_attention(), device_->supports_node, type->bytes_for});
  device_->supports_node = supports_node;
  if (type->bytes_for != nullptr) type->bytes_for = bytes_for;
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
      handoff_->attend(backend, node);
      first = i + 1;
    }
    return first == 0 ? host_compute(backend, graph) : compute_piece(first, count);
  } catch (const std::exception& error) {
    say_once(error.what());
    return Status::failed;
  }
}

}  // namespace kvattn::ggml
