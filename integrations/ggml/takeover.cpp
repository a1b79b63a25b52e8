#include "takeover.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "report.h"

namespace kvattn::ggml {

std::unique_ptr<Takeover> Takeover::create() {
  auto takeover = std::make_unique<Takeover>();
  const kva_parallel_for on_crew = [](void* self, int32_t count, Crew::Task task, void* argument) {
    static_cast<Takeover*>(self)->crew_->run(count, task, argument);
  };
  takeover->attention_ = Attention::create(on_crew, takeover.get());
  return takeover->attention_ ? std::move(takeover) : nullptr;
}

Takeover::~Takeover() {
  if (nodes_seen_ == 0 || attention_->settings().log != Log::details) return;
  std::array<char, 96> line{};
  std::snprintf(line.data(), line.size(), "computed %" PRId64 " of %" PRId64 " attention nodes",
                nodes_computed_, nodes_seen_);
  say(line.data());
}

Takeover::Loan::Loan(Takeover& lender, Tensor& node)
    : takeover(lender), lent(node), original(node) {
  const CustomOperator custom{on_each_thread, kAllThreads, this};
  node.op = lender.attention_->host().custom_op();
  std::memcpy(node.parameters.data(), &custom, sizeof custom);
}

Takeover::Loan::~Loan() {
  lent.op = original.op;
  lent.parameters = original.parameters;
}

void Takeover::on_each_thread(Tensor* /*node*/, const Tensor* /*source*/, int thread, int threads,
                              void* loan) {
  auto& [self, lent, original, crew] = *static_cast<Loan*>(loan);
  if (thread != 0) {
    crew.help(thread);
    return;
  }
  if (self.status_ == Status::success) {
    self.crew_ = &crew;
    self.attention_->set_threads(threads);
    self.status_ = self.attention_->compute(original);
    self.crew_ = nullptr;
    if (self.status_ == Status::success) ++self.nodes_computed_;
  }
  crew.release();
}

// A node that we decline is left as it is.
void Takeover::lend_nodes(Graph* graph) {
  const Host& host = attention_->host();
  for (int i = 0, count = host.node_count(graph); i < count; ++i) {
    Tensor& node = *host.node_at(graph, i);
    if (!host.is_attention(node) || !host.needs_result(node)) continue;
    ++nodes_seen_;
    if (attention_->accepts(node)) loans_.emplace_back(*this, node);
  }
}

Status Takeover::compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept {
  try {
    lend_nodes(graph);
  } catch (const std::bad_alloc&) {
    report_declined("a node", "out of memory");
  }
  status_ = Status::success;
  const Status status = host_compute(backend, graph);
  loans_.clear();
  return status == Status::success ? status_ : status;
}

}  // namespace kvattn::ggml
