#pragma once

#include <map>

#include "cache/cache.h"

namespace kvattn::cache {

// Validates first. On a GPU, the journal learns later whether the values were fit for the cache.
// `values` is null for a latent layer.
void append(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
            const kva_tensor* values, const RowLaunch& how);

// Does all that an append of such keys would do, but store them. Until it is destroyed, the
// sequences have the new length, so that the attention which follows can be prepared too.
class TrialAppend {
 public:
  TrialAppend(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
              const RowLaunch& how);
  TrialAppend(const TrialAppend&) = delete;
  TrialAppend& operator=(const TrialAppend&) = delete;
  ~TrialAppend();

  // How many of a sequence's tokens have been stored.
  [[nodiscard]] int64_t stored(const History& history) const;

 private:
  std::map<History*, int64_t, std::less<>> lengths_;  // before the trial
};

}  // namespace kvattn::cache
