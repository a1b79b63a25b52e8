#pragma once

#include <kvattn/kvattn.hpp>

#include "common/choice.h"

namespace kvattn {

// As `kvattn info` lists them. Naming the CPU starts no GPU's driver.
inline kva_backend backend_named(std::string_view what, std::string_view name) {
  Choices names;
  std::vector<kva_backend> backends;
  for (int32_t index = 0; index < kva_target_count(); ++index) {
    auto target = kva::make<kva_target_info>();
    kva::check(kva_target_describe(index, &target));
    if (!backends.empty() && backends.back() == target.backend) continue;
    names.emplace_back(target.backend_name);
    backends.push_back(target.backend);
    if (edit_distance(name, names.back()) == 0) break;
  }
  return backends[choose(what, name, names)];
}

}  // namespace kvattn
