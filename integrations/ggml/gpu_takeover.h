// Runs the attention nodes of a host's GPU backend, in the host's own buffers. The graph is cut at
// each such node, and the pieces between go to the host.
#pragma once

#include "handoff.h"
#include "takeover.h"

namespace kvattn::ggml {

// Whether the user has asked for this; see `kvattn run --gpu`.
bool gpu_is_wanted();
// Gives the device up for good. False if it is too late, since the host now counts on kvattn.
bool leave_to_host(Device* device);

class GpuTakeover final : public Interceptor {
 public:
  // Throws if we cannot serve this device.
  GpuTakeover(const Host& host, Device* device);

  // Tells the host that the device supports the nodes that we take, and that they need no room
  // for an f16 copy of the cache. From then on, all the device's backends must be taken over.
  void claim_device();

  Status compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept override;

 private:
  const Host& host_;
  Device* device_;
  std::unique_ptr<Handoff> handoff_;
  GraphView (*view_graph_)(Graph*, int first, int end) = HostFunction("ggml_graph_view");
};

}  // namespace kvattn::ggml
