// Fits one of our attention calls in between two pieces of a GPU backend's own work.
#pragma once

#include "attention.h"

namespace kvattn::ggml {

class Handoff {
 public:
  virtual ~Handoff() = default;

  // The one that its calls run on.
  [[nodiscard]] virtual const kva::Context& context() const = 0;
  // Another for the same device, which may outlive this.
  [[nodiscard]] virtual std::unique_ptr<Attention> new_attention() const = 0;
  // After the backend's work so far, and before its later work.
  virtual void attend(Backend* backend, const Tensor& node) = 0;
};

// These throw if we cannot serve the device. The first serves ROCm too.
std::unique_ptr<Handoff> cuda_handoff(const Host& host, Device* device, const std::string& vendor);
std::unique_ptr<Handoff> metal_handoff(const Host& host, Device* device);

}  // namespace kvattn::ggml
