// Attention in float64, written to be checked by eye: the oracle for every other backend.
#pragma once

#include "core/backend.h"

namespace kvattn::reference {

inline constexpr Target kTarget{KVA_BACKEND_REFERENCE, "reference", "float64", nullptr};

std::unique_ptr<Backend> create(const kva_context_options& options);

}  // namespace kvattn::reference
