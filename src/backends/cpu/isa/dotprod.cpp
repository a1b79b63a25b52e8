namespace kvattn::cpu {
constexpr int kLanes = 4;
}  // namespace kvattn::cpu

#include "backends/cpu/simd/neon.h"
// The kernels are written in the vocabulary above.
#include "backends/cpu/kernels/table_integer.h"

namespace kvattn::cpu {
constinit const Kernels kDotProdKernels = integer_kernels();
}  // namespace kvattn::cpu
