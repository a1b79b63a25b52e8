#pragma once

#include "cache/cache.h"

namespace kvattn::cache {

// Validates first, and has finished when it returns.
void append(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
            const kva_tensor& values, const RowLaunch& how);

}  // namespace kvattn::cache
