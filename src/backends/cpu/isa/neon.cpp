namespace kvattn::cpu {
constexpr int kLanes = 4;
}  // namespace kvattn::cpu

#define KVATTN_PLAIN_NEON  // even where the compiler assumes dotprod, as Apple's does
#include "backends/cpu/simd/neon.h"
// The kernels are written in the vocabulary above.
#include "backends/cpu/kernels/table_integer.h"

namespace kvattn::cpu {
constinit const Kernels kNeonKernels = integer_kernels();
}  // namespace kvattn::cpu
