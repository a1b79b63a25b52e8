// Runs the attention nodes of a host's GPU backend, in the host's own buffers. The graph is cut at
// each such node, and the pieces between go to the host.
#pragma once

#include "handoff.h"
#include "interceptor.h"

namespace kvattn::ggml {

// Whether the user has asked for this; see `kvattn run --gpu`.
bool gpu_is_wanted();

class GpuInterceptor final : public Interceptor {
 public:
  // Claims the device, or throws if we cannot serve it.
  GpuInterceptor(const Host& host, Device* device);

  Status compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept override;

 private:
  const Host& host_;
  Device* device_;
  std::unique_ptr<Handoff> handoff_;
  GraphView (*view_graph_)(Graph*, int first, int end) = HostFunction("ggml_graph_view");
};

}  // namespace kvattn::ggml
