namespace kvattn::cpu {
constexpr int kLanes = 16;
constexpr bool kVnni = true;
}  // namespace kvattn::cpu

#include "backends/cpu/simd/avx512.h"
// The kernels are written in the vocabulary above.
#include "backends/cpu/kernels/table_integer.h"

namespace kvattn::cpu {
constinit const Kernels kAvx512Kernels = integer_kernels();
}  // namespace kvattn::cpu
