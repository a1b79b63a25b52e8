// Views as kernels take them. These throw for what a GPU cannot address.
#pragma once

#include "backends/gpu/arguments.h"
#include "core/partial.h"

namespace kvattn::gpu {

// Kernels count rows and keys in 32 bits, with room to round them up.
int small(const char* name, int64_t count);

// The greatest power of two, up to 16, that divides every row's address and size.
int alignment_of(const View& view);

Operand operand_of(const View& view);
Indices indices_of(const IndexView& view);
Destination destination_of(const kvattn::Destination& views);

}  // namespace kvattn::gpu
