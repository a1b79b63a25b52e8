namespace kvattn::cpu {
constexpr int kLanes = 8;
constexpr bool kVnni = true;
}  // namespace kvattn::cpu

#include "backends/cpu/simd/avx2.h"
// The kernels are written in the vocabulary above.
#include "backends/cpu/kernels/table_integer.h"

namespace kvattn::cpu {
constinit const Kernels kAvxVnniKernels = integer_kernels();
}  // namespace kvattn::cpu
