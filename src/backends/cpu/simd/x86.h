// The x86 intrinsics: the compiler's own, or in tests an emulation of them.
#pragma once

#ifdef KVATTN_EMULATED_INTRINSICS
#include KVATTN_EMULATED_INTRINSICS
#else
// GCC 12 warns of the operands that its own AVX-512 intrinsics leave undefined (its bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

// Left to itself, the compiler copies or regroups running sums and runs out of registers.
#define KVATTN_PIN(sum) asm("" : "+v"(sum))
#define KVATTN_DOT(instruction, registers, intrinsic, sum, a, b) \
  asm(instruction " %2, %1, %0" : "+" registers(sum) : registers(a), registers(b))
#endif

#include "backends/cpu/simd/vectors.h"
