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
  const Attention* attention = interceptor->attention_.get();
  if (attention == nullptr) return nullptr;
  if (const Settings& settings = attention->settings();
      settings.exact_tokens != 0 && settings.backend == KVA_BACKEND_CPU)
    interceptor->exact_tokens_.emplace(attention->host(), attention->context(),
                                       settings.exact_tokens);
  return interceptor;
}

CpuInterceptor::~CpuInterceptor() {
  if (nodes_seen_ == 0 || attention_->settings().log != Log::details) return;
  std::array<char, 96> line{};
  std::snprintf(line.data(), line.size(), "computed %" PRId64 " of %" PRId64 " attention nodes",
                nodes_computed_, nodes_seen_);
  say(line.data());
}

CpuInterceptor::PatchedNode::PatchedNode(CpuInterceptor& owner, Tensor& node, Step given)
    : interceptor(owner), in_graph(node), original(node), step(given) {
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
  PatchedNode& node = *static_cast<PatchedNode*>(patched);
  if (thread != 0) return node.host_threads.follow(thread);
  node.host_threads.lead(threads, [&] {
    if (node.interceptor.status_ != Status::success) return;
    node.interceptor.attention_->set_threads(threads);
    node.interceptor.perform(node);
  });
}

void CpuInterceptor::perform(PatchedNode& node) noexcept {
  const Step& step = node.step;
  host_threads_ = &node.host_threads;
  if (step.write != nullptr)
    return exact_tokens_->copy(*step.copies, step.side, *step.write, node.host_threads);
  const auto with_copies = [this, &step](const kva_attention& call, const kva_launch& launch) {
    return exact_tokens_->attend(*step.copies, call, launch, step.is_last_reader, *host_threads_);
  };
  status_ = step.copies != nullptr ? attention_->compute(node.original, with_copies)
                                   : attention_->compute(node.original);
  if (status_ == Status::success) ++nodes_computed_;
}

// So that the first line can give the memory for all layers.
void CpuInterceptor::preview(Graph* graph) noexcept {
  if (!exact_tokens_ || attention_->has_announced()) return;
  const Host& host = attention_->host();
  try {
    for (int i = 0, begin = 0, count = host.node_count(graph); i < count; ++i) {
      if (host.is_attention(*host.node_at(graph, i)))
        exact_tokens_->prepare(graph, std::exchange(begin, i), i);
    }
  } catch (const std::exception&) {
    return;  // it is reported when the graph is computed
  }
}

void CpuInterceptor::patch_attention(Graph* graph, int begin, int index) {
  const Host& host = attention_->host();
  const auto [copies, writes] = exact_tokens_ ? exact_tokens_->prepare(graph, begin, index)
                                              : std::pair<LayerCopies*, ExactTokens::Writes>();
  for (size_t side = 0; side < writes.count; ++side) {
    const int write = writes.nodes[side];
    patched_nodes_.emplace_back(*this, *host.node_at(graph, write + 1),
                                Step{copies, host.node_at(graph, write), side});
  }
  patched_nodes_.emplace_back(*this, *host.node_at(graph, index), Step{copies});
  if (copies == nullptr || writes.count != 0) return;
  for (PatchedNode& node : patched_nodes_) {
    if (node.step.copies == copies) node.step.is_last_reader = &node == &patched_nodes_.back();
  }
}

// A node that we decline is left as it is.
void CpuInterceptor::patch_nodes(Graph* graph) {
  const Host& host = attention_->host();
  if (exact_tokens_) exact_tokens_->forget_old_layers();
  for (int i = 0, begin = 0, count = host.node_count(graph); i < count; ++i) {
    const Tensor& node = *host.node_at(graph, i);
    if (!host.is_attention(node) || !host.needs_result(node)) continue;
    ++nodes_seen_;
    if (attention_->accepts(node)) patch_attention(graph, std::exchange(begin, i), i);
  }
  if (exact_tokens_ && !attention_->has_announced())
    attention_->announce_too(exact_tokens_->description());
}

Status CpuInterceptor::compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept {
  try {
    patch_nodes(graph);
  } catch (const std::exception& error) {
    report_declined("a node", error.what());
  }
  status_ = Status::success;
  const Status status = host_compute(backend, graph);
  patched_nodes_.clear();
  return status == Status::success ? status_ : status;
}

}  // namespace kvattn::ggml
