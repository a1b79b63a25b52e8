#include "interceptor.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "report.h"

namespace kvattn::ggml {

std::unique_ptr<CpuInterceptor> CpuInterceptor::create() {
  auto interceptor = std::make_unique<CpuInterceptor>();
  const kva_parallel_for on_host_threads = [](void* self, int32_t count, HostThreads::Task task,
                                              void* argument) {
    static_cast<CpuInterceptor*>(self)->host_threads_->run(count, task, argument);
  };
  interceptor->attention_ = Attention::create(on_host_threads, interceptor.get());
  return interceptor->attention_ ? std::move(interceptor) : nullptr;
}

CpuInterceptor::~CpuInterceptor() {
  if (nodes_seen_ == 0 || attention_->settings().log != Log::details) return;
  std::array<char, 96> line{};
  std::snprintf(line.data(), line.size(), "computed %" PRId64 " of %" PRId64 " attention nodes",
                nodes_computed_, nodes_seen_);
  say(line.data());
}

CpuInterceptor::PatchedNode::PatchedNode(CpuInterceptor& owner, Tensor& node)
    : interceptor(owner), in_graph(node), original(node) {
  const CustomOperator custom{on_each_thread, kAllThreads, this};
  node.op = owner.attention_->host().custom_op();
  std::memcpy(node.parameters.data(), &custom, sizeof custom);
}

CpuInterceptor::PatchedNode::~PatchedNode() {
  in_graph.op = original.op;
  in_graph.parameters = original.parameters;
}

void CpuInterceptor::on_each_thread(Tensor* /*node*/, const Tensor* /*source*/, int thread,
                                    int threads, void* patched) {
  auto& [self, in_graph, original, host_threads] = *static_cast<PatchedNode*>(patched);
  if (thread != 0) {
    host_threads.run_task(thread);
    return;
  }
  if (self.status_ == Status::success) {
    self.host_threads_ = &host_threads;
    self.attention_->set_threads(threads);
    self.status_ = self.attention_->compute(original);
    self.host_threads_ = nullptr;
    if (self.status_ == Status::success) ++self.nodes_computed_;
  }
  host_threads.release();
}

// A node that we decline is left as it is.
void CpuInterceptor::patch_nodes(Graph* graph) {
  const Host& host = attention_->host();
  for (int i = 0, count = host.node_count(graph); i < count; ++i) {
    Tensor& node = *host.node_at(graph, i);
    if (!host.is_attention(node) || !host.needs_result(node)) continue;
    ++nodes_seen_;
    if (attention_->accepts(node)) patched_nodes_.emplace_back(*this, node);
  }
}

Status CpuInterceptor::compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept {
  try {
    patch_nodes(graph);
  } catch (const std::bad_alloc&) {
    report_declined("a node", "out of memory");
  }
  status_ = Status::success;
  const Status status = host_compute(backend, graph);
  patched_nodes_.clear();
  return status == Status::success ? status_ : status;
}

}  // namespace kvattn::ggml
