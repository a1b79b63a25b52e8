namespace kvattn::cpu {
constexpr int kLanes = 4;
}  // namespace kvattn::cpu

#include "backends/cpu/simd/portable.h"
// The kernels are written in the vocabulary above.
#include "backends/cpu/kernels/table_f32.h"

namespace kvattn::cpu {
constinit const Kernels kPortableKernels = f32_kernels();
}  // namespace kvattn::cpu
