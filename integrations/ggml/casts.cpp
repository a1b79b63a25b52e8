#include "casts.h"

#include <atomic>
#include <optional>
#include <utility>

#include "probe_graph.h"
#include "report.h"

namespace kvattn::ggml {
namespace {

class CastRemover {
 public:
  explicit CastRemover(const Host& host) : host_(host) {
    const ProbeGraph probe(kF32, false);
    cast_op_ = cast_(probe.arena(), probe.k, kF16)->op;
    view_op_ = view_(probe.arena(), probe.k, 1, 0)->op;
  }

  void rewrite(Graph* graph) const {
    for (int i = 0, count = host_.node_count(graph); i < count; ++i) {
      const Tensor& node = *host_.node_at(graph, i);
      if (!host_.is_attention(node)) continue;
      for (Tensor* operand : {node.sources[kK], node.sources[kV]}) {
        if (!is_needless_cast(*operand)) continue;
        const std::optional<int> cast = find_unspoilt(graph, *operand, i);
        if (cast && feeds_only(graph, *cast, i)) make_view(*operand);
      }
    }
  }

  // Whether a scheduler on `backend` now drops the cast of K, and keeps one of V that has a
  // second use.
  [[nodiscard]] bool works_on(Backend* backend) const {
    void* (*const create)(Backend**, BufferType**, int, size_t, bool, bool) =
        HostFunction("ggml_backend_sched_new");
    void (*const split)(void*, Graph*) = HostFunction("ggml_backend_sched_split_graph");
    void (*const destroy)(void*) = HostFunction("ggml_backend_sched_free");
    const ProbeGraph probe(kF32, false);
    Tensor* k = cast_(probe.arena(), probe.k, kF16);
    Tensor* v = cast_(probe.arena(), probe.v, kF16);
    probe.add_to_graph(probe.attend(k, v));
    probe.add_to_graph(cast_(probe.arena(), v, kF32));
    void* scheduler = create(&backend, nullptr, 1, 32, false, false);
    split(scheduler, probe.graph);
    destroy(scheduler);
    return k->type == kF32 && v->type == kF16;
  }

 private:
  [[nodiscard]] bool is_needless_cast(const Tensor& node) const {
    const Tensor* source = node.sources[0];
    return node.op == cast_op_ && node.type == kF16 && node.data == nullptr &&
           node.view_source == nullptr && source->type == kF32 &&
           source->strides[0] == sizeof(float) && source->extents == node.extents;
  }

  // The cast's place ahead of attention. Nothing if it is in another part of the graph, or if a
  // node between the two writes to its source.
  [[nodiscard]] std::optional<int> find_unspoilt(Graph* graph, const Tensor& cast,
                                                 int attention_index) const {
    for (int i = attention_index - 1; i >= 0; --i) {
      const Tensor& node = *host_.node_at(graph, i);
      if (&node == &cast) return i;
      if (!host_.is_view(node) && node.view_source == storage_of(cast.sources[0])) break;
    }
    return {};
  }

  // Only the host knows of uses in the rest of the graph, so we ask if it could fuse the two nodes.
  [[nodiscard]] bool feeds_only(Graph* graph, int cast_index, int attention_index) const {
    const Tensor* cast = host_.node_at(graph, cast_index);
    Tensor& attention = *host_.node_at(graph, attention_index);
    // ggml lists a cast as its own second source, and counts that as a use. Listing it among
    // attention's sources for a moment makes the counts agree.
    Tensor* const spare = std::exchange(attention.sources.back(), cast->sources[1]);
    const std::array indices{cast_index, attention_index};
    const std::array ops{cast->op, attention.op};
    const bool is_sole_use = can_fuse_(graph, indices.data(), 2, ops.data(), &attention_index, 1);
    attention.sources.back() = spare;
    return is_sole_use;
  }

  void make_view(Tensor& cast) const {
    Tensor* source = cast.sources[0];
    cast.op = view_op_;
    cast.type = kF32;
    cast.strides = source->strides;
    cast.sources[1] = nullptr;
    cast.view_source = storage_of(source);
    cast.view_offset = source->view_offset;
  }

  const Host& host_;
  int cast_op_, view_op_;
  Tensor* (*cast_)(Arena*, Tensor*, int) = HostFunction("ggml_cast");
  Tensor* (*view_)(Arena*, Tensor*, int64_t, size_t) = HostFunction("ggml_view_1d");
  bool (*can_fuse_)(const Graph*, const int* nodes, int, const int* ops, const int* outputs,
                    int) = HostFunction("ggml_can_fuse_subgraph_ext");
};

const CastRemover& cast_remover() {
  static const CastRemover remover(*Host::get());
  return remover;
}

std::atomic<OptimizeGraph> host_optimize{nullptr};  // the CPU backend has had none so far

}  // namespace

void remove_casts(Backend* backend, Graph* graph, void* options) {
  cast_remover().rewrite(graph);
  if (const OptimizeGraph own = host_optimize) own(backend, graph, options);
}

void remove_casts_on(const Host& host, Backend* backend, OptimizeGraph optimize) {
  OptimizeGraph& slot = host.backend_slots.optimize.in(backend);
  const OptimizeGraph own = slot;
  try {
    const CastRemover& remover = cast_remover();
    host_optimize = own;
    slot = optimize;
    static const bool works = remover.works_on(backend);
    if (!works) throw unknown_to_us("way to optimize a graph");
  } catch (const std::exception& error) {
    slot = own;
    say_once(std::string("any f32 K and V are still cast to f16: ") + error.what());
  }
}

}  // namespace kvattn::ggml
