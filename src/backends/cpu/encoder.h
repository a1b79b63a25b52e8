// Cache writes on the vector encoders.
#pragma once

#include "backends/cpu/kernels.h"
#include "core/cancellation.h"
#include "core/transform.h"

namespace kvattn::cpu {

void encode(const View& values, const View& cache, const Kernels& kernels, const RowLaunch& how);
// As store_plainly, for rows of up to kMaxHeadSize values.
bool store(const Storing& storing, const Kernels& kernels, const Cancellation& cancellation);

}  // namespace kvattn::cpu
