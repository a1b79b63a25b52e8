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
    std::string gpu;     // one of its devices, such as Vulkan0, to take the place of both
    int threads = 2;
    int precision = 10;  // ggml_prec; upstream's llama.cpp asks for f32
  };

  GgmlGraphs(const Setup& setup, const harness::Workload& workload);

  void compute() const;
  // Brings the first graph's result to the workload's output.
  void fetch(const kva_tensor& output) const;
  [[nodiscard]] std::string device_name() const;
  // What the library's own CPU backend would need.
  [[nodiscard]] size_t workspace_bytes() const;

 private:
  template <class Result = void*, class... Arguments>
  Result call(const char* name, Arguments... arguments) const;
  [[nodiscard]] void* create_backend() const;
  [[nodiscard]] int type_of(kva_format format) const;
  void place(void* tensor, void* data) const;
  [[nodiscard]] void* placed_view(void* view) const;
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
