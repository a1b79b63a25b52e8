#pragma once

#include "core/backend.h"

namespace kvattn::cpu {

// One target for each instruction set, best first.
int target_count();
Target target(int index);

std::unique_ptr<Backend> create(const kva_context_options& options);

}  // namespace kvattn::cpu
