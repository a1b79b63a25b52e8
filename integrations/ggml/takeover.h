// Lends a graph's attention nodes to kvattn for one computation. Each poses as a custom operator,
// which the host calls on all its threads. So the graph stays in one piece, and there is no second
// pool of threads to compete with the host's.
#pragma once

#include <deque>

#include "attention.h"
#include "crew.h"

namespace kvattn::ggml {

class Takeover {
 public:
  // Null if we cannot serve this host or these settings; the user has then been told why.
  static std::unique_ptr<Takeover> create();

  [[nodiscard]] Attention& attention() const { return *attention_; }

  // Has `backend` compute the graph with its own function.
  Status compute(ComputeGraph host_compute, Backend* backend, Graph* graph) noexcept;

 private:
  struct Loan {
    Loan(Takeover& lender, Tensor& node);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    Takeover& takeover;
    Tensor& lent;
    Tensor original;
    Crew crew;
  };

  static void on_each_thread(Tensor* node, const Tensor* source, int thread, int threads,
                             void* loan);
  void lend_nodes(Graph* graph);

  std::unique_ptr<Attention> attention_;
  std::deque<Loan> loans_;
  Crew* crew_ = nullptr;  // of the node that is being computed
  Status status_ = Status::success;
};

}  // namespace kvattn::ggml
