// The only source that depends on which kernels are built: KVATTN_BUILT_SETS lists their names.
#include "backends/cpu/instruction_sets.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "backends/cpu/processor.h"

namespace kvattn::cpu {
namespace {

// At compile time, so that the linker is never asked for kernels that were left out.
consteval InstructionSet as_built(InstructionSet set) {
  const std::initializer_list<std::string_view> built{KVATTN_BUILT_SETS};
  if (std::ranges::find(built, std::string_view(set.name)) == built.end()) set.kernels = nullptr;
  return set;
}

constexpr std::array kInstructionSets{
#ifdef __x86_64__
    as_built({"avx512", &kAvx512Kernels, kAvx2 | kAvx512 | kAvx512Vnni,
              "the processor lacks AVX-512 with VNNI"}),
    as_built({"avx512bw", &kAvx512BwKernels, kAvx2 | kAvx512, "the processor lacks AVX-512"}),
    as_built({"avxvnni", &kAvxVnniKernels, kAvx2 | kAvxVnni, "the processor lacks AVX-VNNI"}),
    as_built({"avx2", &kAvx2Kernels, kAvx2, "the processor lacks AVX2 with FMA and F16C"}),
#elif defined(__aarch64__)
    as_built({"i8mm", &kI8mmKernels, kDotProd | kI8mm, "the processor lacks i8mm"}),
    as_built({"dotprod", &kDotProdKernels, kDotProd, "the processor lacks dotprod"}),
    as_built({"neon", &kNeonKernels, 0, nullptr}),
#endif
    as_built({"portable", &kPortableKernels, 0, nullptr}),
};

}  // namespace

bool InstructionSet::suits_processor() const {
  static const unsigned features = processor_features();  // slow to ask in a virtual machine
  return (needs & ~features) == 0;
}

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

const InstructionSet& native_instruction_set() {
  return *std::ranges::find_if(kInstructionSets, &InstructionSet::suits_processor);
}

}  // namespace kvattn::cpu
