// A small attention problem that the host builds with its own functions, so that we can see what it
// makes of it.
#pragma once

#include <memory>

#include "host.h"

namespace kvattn::ggml {

class ProbeGraph {
 public:
  static constexpr float kScale = 0.5F, kMaxBias = 8, kSoftcap = 30;

  // Without `has_data`, tensors are left for a scheduler to allocate.
  ProbeGraph(int cache_type, bool has_data)
      : arena_(create_arena_({.bytes = 1 << 20, .headers_only = !has_data}), free_arena_),
        q(tensor(kF32, 32, 3, 4)),
        k(tensor(cache_type, 32, 64, 2)),
        v(tensor(cache_type, 16, 64, 2)),
        mask(tensor(kF16, 64, 64)),
        graph(new_graph_(arena())) {}

  [[nodiscard]] Arena* arena() const { return arena_.get(); }
  [[nodiscard]] Tensor* tensor(int type, int64_t size, int64_t tokens = 1,
                               int64_t heads = 1) const {
    return new_tensor_(arena(), type, size, tokens, heads, 1);
  }
  [[nodiscard]] Tensor* attend(Tensor* keys, Tensor* values) const {
    return attend_(arena(), q, keys, values, mask, kScale, kMaxBias, kSoftcap);
  }
  void add_to_graph(Tensor* node) const { add_to_graph_(graph, node); }

 private:
  Arena* (*create_arena_)(ArenaOptions) = HostFunction("ggml_init");
  void (*free_arena_)(Arena*) = HostFunction("ggml_free");
  Tensor* (*new_tensor_)(Arena*, int, int64_t, int64_t, int64_t,
                         int64_t) = HostFunction("ggml_new_tensor_4d");
  Tensor* (*attend_)(Arena*, Tensor*, Tensor*, Tensor*, Tensor*, float, float,
                     float) = HostFunction("ggml_flash_attn_ext");
  Graph* (*new_graph_)(Arena*) = HostFunction("ggml_new_graph");
  void (*add_to_graph_)(Graph*, Tensor*) = HostFunction("ggml_build_forward_expand");
  std::unique_ptr<Arena, void (*)(Arena*)> arena_;

 public:
  Tensor *const q, *const k, *const v, *const mask;
  Graph* const graph;
};

}  // namespace kvattn::ggml
