#include "claims.h"

#include <map>
#include <mutex>
#include <set>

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
// The attention nodes that were last allocated without room for the host's f16 copy of the cache.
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

}  // namespace

void claim(Device* device, Handoff& handoff) {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device)) return;
  if (declined_devices.contains(device))
    throw std::runtime_error("an earlier backend of this device was left to the host");
  BufferType* type = device->buffer_type(device);
  claims.emplace(device, Claim{handoff.new_attention(), device->supports_node, type->bytes_for});
  device->supports_node = supports_node;
  if (type->bytes_for != nullptr) type->bytes_for = bytes_for;
}

bool leave_to_host(Device* device) {
  const std::lock_guard guard(claims_lock);
  if (claims.contains(device)) return false;
  declined_devices.insert(device);
  return true;
}

bool is_claimed(Device* device, const Tensor& node) {
  if (claim_on(device)->takes(node)) return true;
  // A kernel may be disabled after its node was sized. The host would then write past that node.
  const std::lock_guard guard(claims_lock);
  if (shrunk_nodes.contains(&node))
    throw std::runtime_error("a node that was planned for kvattn can no longer run; drop --gpu");
  return false;
}

}  // namespace kvattn::ggml
