// Contexts for the targets that this machine can run.
#pragma once

#include <kvattn/kvattn.hpp>

#include <optional>
#include <vector>

namespace kvattn::harness {

kva_context_options options_for(const kva_target_info& target, int threads);

inline bool is_gpu(kva_backend backend) {
  return backend != KVA_BACKEND_CPU && backend != KVA_BACKEND_REFERENCE;
}

// With a device, each GPU target is on its backend's device of that number, even a software driver.
std::vector<kva_target_info> targets_on(std::optional<int> device);

// A context for each target that can run on this machine, other than the reference.
std::vector<kva::Context> available_contexts(int threads, std::optional<kva_backend> only = {},
                                             std::optional<int> device = {});

}  // namespace kvattn::harness
