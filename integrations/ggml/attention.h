// Runs a host's attention nodes. Both ways into the host share this.
#pragma once

#include <kvattn/kvattn.hpp>

#include <memory>

#include "host.h"

namespace kvattn::ggml {

// One for each of the host's backends, since those may compute at once.
class Attention {
 public:
  // Null, after saying why, if the host or the environment does not allow it.
  static std::unique_ptr<Attention> create(kva_parallel_for parallel_for = nullptr,
                                           void* user = nullptr) noexcept;

  [[nodiscard]] const Host& host() const { return host_; }

  // Looks at shapes and types alone. Says why if it declines.
  [[nodiscard]] bool accepts(const Tensor& node) const noexcept;
  // If it fails, it says why and has written nothing.
  [[nodiscard]] Status compute(const Tensor& node) noexcept;

  void set_threads(int threads) const noexcept;
  void set_abort_callback(AbortCallback callback, void* argument) noexcept {
    abort_callback_ = callback;
    abort_argument_ = argument;
  }

 private:
  Attention(const Host& host, const kva_context_options& options);
  [[nodiscard]] kva_attention translate(const Tensor& node) const;

  const Host& host_;
  kva::Context context_;
  kva_precision precision_;
  bool logs_;
  AbortCallback abort_callback_ = nullptr;
  void* abort_argument_ = nullptr;
};

}  // namespace kvattn::ggml
