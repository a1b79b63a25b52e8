// Benchmark shapes, and their operands laid out as llama.cpp passes them.
#pragma once

#include <map>

#include "harness/accuracy.h"

namespace kvattn::harness {

// By name. Formats are left for the caller to choose.
const std::map<std::string, Case>& presets();

// Reads "q8_0", or "q8_0/q4_0" for K and V.
void set_formats(Case& spec, const std::string& pair);

class Workload {
 public:
  // The case may have a causal mask, a window that ends at the query, or neither.
  explicit Workload(const Case& spec);

  // With few queries the limit is memory, and the calls walk enough caches to miss the
  // processor's own, as a model's layers do.
  [[nodiscard]] bool is_streaming() const { return spec_.queries < 16; }
  [[nodiscard]] std::span<const kva_attention> calls() const { return calls_; }

  // Per call. Operations are 2 * (Dk + Dv) for each visible query, head and key.
  [[nodiscard]] double operations() const;
  [[nodiscard]] int64_t cache_bytes() const { return cache_bytes_; }

  [[nodiscard]] double error_bound() const {
    return harness::error_bound(calls_.front(), spec_.data);
  }
  // The mean error of some rows of a finished call's output.
  [[nodiscard]] double sampled_error(const kva_tensor& output) const;

 private:
  Case spec_;
  Operands operands_;
  int64_t cache_bytes_;
  std::vector<Array> copies_;
  std::vector<kva_attention> calls_;
};

}  // namespace kvattn::harness
