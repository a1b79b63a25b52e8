// Runs a CPU backend's attention nodes in kvattn. While a graph is computed, each such node is
// patched to be a custom operator, which the host calls on all its threads. So the graph stays in
// one piece, and there is no second pool of threads to compete with the host's. For exact
// tokens, so is the view that follows each write to the cache.
#pragma once

#include <deque>

#include "attention.h"
#include "exact_tokens.h"

namespace kvattn::ggml {

// Comes between the host and one of its backends.
class Interceptor {
 public:
  virtual ~Interceptor() = default;

  // Computes the graph, with the backend's own function for what kvattn does not take.
  virtual Status compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept = 0;
  // Sees each piece of a graph that a scheduler has made, before any is computed.
  virtual void preview(Graph* /*graph*/) noexcept {}
  virtual void set_abort_callback(AbortCallback /*callback*/, void* /*argument*/) noexcept {}
};

class CpuInterceptor final : public Interceptor {
 public:
  // Null if we cannot serve this host or these settings; the user has then been told why.
  static std::unique_ptr<CpuInterceptor> create();
  ~CpuInterceptor() override;

  Status compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept override;
  void preview(Graph* graph) noexcept override;
  void set_abort_callback(AbortCallback callback, void* argument) noexcept override {
    attention_->set_abort_callback(callback, argument);
  }

 private:
  // Attention, or with a `write` the copying of its rows.
  struct Step {
    LayerCopies* copies = nullptr;
    const Tensor* write = nullptr;
    size_t side = 0;
    bool is_last_reader = true;
  };

  // Makes a node a custom operator, and restores it when destroyed.
  struct PatchedNode {
    PatchedNode(CpuInterceptor& owner, Tensor& node, Step given);
    PatchedNode(const PatchedNode&) = delete;
    PatchedNode& operator=(const PatchedNode&) = delete;
    ~PatchedNode();

    CpuInterceptor& interceptor;
    Tensor& in_graph;
    Tensor original;
    Step step;
    HostThreads host_threads;
  };

  static void on_each_thread(Tensor* node, const Tensor* source, int thread, int threads,
                             void* patched);
  void perform(PatchedNode& node) noexcept;
  void patch_nodes(Graph* graph);
  void patch_attention(Graph* graph, int begin, int index);

  std::unique_ptr<Attention> attention_;
  std::optional<ExactTokens> exact_tokens_;
  std::deque<PatchedNode> patched_nodes_;
  HostThreads* host_threads_ = nullptr;  // of the node that is being computed
  Status status_ = Status::success;
  int64_t nodes_seen_ = 0, nodes_computed_ = 0;
};

}  // namespace kvattn::ggml
