// Cache writes on the vector encoders.
#pragma once

#include "backends/cpu/kernels.h"

namespace kvattn::cpu {

void encode(const View& values, const View& cache, const Kernels& kernels);

}  // namespace kvattn::cpu
