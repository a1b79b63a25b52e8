#include "gpu_interceptor.h"

#include "claims.h"
#include "report.h"

namespace kvattn::ggml {
namespace {

// Loads a kernel and takes the workspace, while a failure can still leave the device to the host.
void warm_up(const kva::Context& context) {
  kva_tensor row = kva::tensor(nullptr, KVA_FORMAT_F16, {.size = 64});
  row.data.memory = context.info().memory;
  context.prepare(kva::attention(row, row, row, row));
}

std::unique_ptr<Handoff> handoff_for(const Host& host, Device* device) {
  Registry* registry = host.registry_of(device);
  if (registry->api_version != 2) {
    throw std::runtime_error("its " + host_release() + " has backend API version " +
                             std::to_string(registry->api_version) + ", and --gpu needs version 2");
  }
  check_device_layout();
  if (device->buffer_type(device)->device != device) throw unknown_to_us("layout of buffer types");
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

GpuInterceptor::GpuInterceptor(const Host& host, Device* device)
    : host_(host), device_(device), handoff_(handoff_for(host, device)) {
  warm_up(handoff_->context());
  claim(device, *handoff_);
}

Status GpuInterceptor::compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept {
  const auto compute_piece = [&](int first, int end) {
    if (first == end) return Status::success;
    GraphView piece = view_graph_(graph, first, end);
    return host_compute(backend, reinterpret_cast<Graph*>(&piece));
  };
  try {
    const int count = host_.node_count(graph);
    int first = 0;
    for (int i = 0; i < count; ++i) {
      const Tensor& node = *host_.node_at(graph, i);
      if (!host_.needs_result(node) || !host_.is_attention(node)) continue;
      if (!is_claimed(device_, node)) continue;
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
