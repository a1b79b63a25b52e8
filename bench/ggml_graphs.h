// A workload as graphs of a ggml that is loaded by path: upstream's, or a fork's.
#pragma once

#include "harness/workload.h"

namespace kvattn::bench {

// Lives as long as the process, and so frees nothing.
class GgmlGraphs {
 public:
  // Computes on the plug-in if there is a path to one, and else on the library's CPU backend.
  GgmlGraphs(const std::string& library, const std::string& plugin, int threads,
             const harness::Workload& workload);

  void compute() const;

 private:
  template <class Result = void*, class... Arguments>
  Result call(const char* name, Arguments... arguments) const;
  [[nodiscard]] void* create_backend(const std::string& plugin, int threads) const;
  [[nodiscard]] int type_of(kva_format format) const;
  void place(void* tensor, void* data) const;
  [[nodiscard]] void* token_major(const kva_tensor& tensor) const;
  [[nodiscard]] void* graph_of(const kva_attention& attention, void* mask) const;

  void* library_;
  void* backend_;
  void* arena_ = nullptr;
  harness::Array padded_mask_;
  std::vector<void*> graphs_;
};

}  // namespace kvattn::bench
