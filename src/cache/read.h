#pragma once

#include "cache/cache.h"

namespace kvattn::cache {

// Gives tokens from `first` on as attention sees them, in host memory. Validates first. Either
// tensor may be null.
void read_tokens(Cache& cache, int64_t layer, int64_t sequence, int64_t first,
                 const kva_tensor* keys, const kva_tensor* values, const RowLaunch& how);

}  // namespace kvattn::cache
