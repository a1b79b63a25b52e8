#include "harness/targets.h"

#include <list>
#include <string>

namespace kvattn::harness {

kva_context_options options_for(const kva_target_info& target, int threads) {
  return {.struct_size = sizeof(kva_context_options),
          .backend = target.backend,
          .device = target.device,
          .variant = target.variant,
          .threads = threads,
          .allow_software = 1};
}

std::vector<kva_target_info> targets_on(std::optional<int> device) {
  std::vector<kva_target_info> targets = kva::targets();
  for (kva_target_info& target : targets) {
    if (!device || !is_gpu(target.backend)) continue;
    target.device = *device;
    target.unavailable = nullptr;
    try {
      const kva::Context trial(options_for(target, 1));
    } catch (const kva::Error& error) {
      static std::list<std::string> reasons;
      target.unavailable = reasons.emplace_back(error.what()).c_str();
    }
  }
  return targets;
}

std::vector<kva::Context> available_contexts(int threads, std::optional<kva_backend> only,
                                             std::optional<int> device) {
  std::vector<kva::Context> contexts;
  for (const kva_target_info& target : targets_on(device)) {
    if (target.unavailable != nullptr || target.backend == KVA_BACKEND_REFERENCE) continue;
    if (only.value_or(target.backend) == target.backend)
      contexts.emplace_back(options_for(target, threads));
  }
  return contexts;
}

}  // namespace kvattn::harness
