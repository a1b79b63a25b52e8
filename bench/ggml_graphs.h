// A workload as graphs of a ggml that is loaded by path: upstream's, or a fork's.
#pragma once

#include "harness/workload.h"

namespace kvattn::bench {

// Lives as long as the process, and so frees nothing.
class GgmlGraphs {
 public:
  struct Setup {
    std::string library;
    std::string plugin;  // if empty, the library's own CPU backend computes
    int threads = 2;
    int precision = 10;  // ggml_prec; upstream's llama.cpp asks for f32
  };

  GgmlGraphs(const Setup& setup, const harness::Workload& workload);

  void compute() const;
  // What the library's own CPU backend would need.
  [[nodiscard]] size_t workspace_bytes() const;

 private:
  template <class Result = void*, class... Arguments>
  Result call(const char* name, Arguments... arguments) const;
  [[nodiscard]] void* create_backend(const std::string& plugin, int threads) const;
  [[nodiscard]] int type_of(kva_format format) const;
  void place(void* tensor, void* data) const;
  [[nodiscard]] void* token_major(const kva_tensor& tensor) const;
  [[nodiscard]] void* graph_of(const kva_attention& attention, void* mask) const;

  Setup setup_;
  void* library_;
  void* backend_;
  void* arena_ = nullptr;
  harness::Array padded_mask_;
  std::vector<void*> graphs_;
};

}  // namespace kvattn::bench
