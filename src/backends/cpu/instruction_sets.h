// The instruction sets that have kernels, and which of them this build and this processor have.
#pragma once

#include <span>

namespace kvattn::cpu {

struct Kernels;

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512BwKernels, kAvx512Kernels;
extern const Kernels kNeonKernels, kDotProdKernels, kI8mmKernels;

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null if this build leaves them out
  unsigned needs;          // Feature bits
  const char* lack;        // what to say of a processor that is without them

  [[nodiscard]] bool suits_processor() const;
};

// Fastest first. The last suits every processor.
std::span<const InstructionSet> instruction_sets();

// The fastest that suits this processor, whether or not this build has it.
const InstructionSet& native_instruction_set();

}  // namespace kvattn::cpu
