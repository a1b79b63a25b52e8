// Many models give all keys a large common part. It moves every logit of a row alike, so it can be
// taken off before encoding, where it would use up the format's range.
#pragma once

#include "cache/cache.h"

namespace kvattn::cache {

// Sets the mean of an empty layer from its first keys. With too few of them, it has none.
void choose_key_mean(const Batch& batch, const View& keys, Scratch& scratch, const RowLaunch& how);

}  // namespace kvattn::cache
