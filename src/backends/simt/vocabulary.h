// What kernels are written in, on every vendor. A translation unit includes one vendor's
// instructions, then its layer, then the kernels. Everything has internal linkage, so the emulator
// can hold both vendors.
//
// The instructions define KVATTN_DEVICE, KVATTN_LAMBDA, KVATTN_UNROLL and KVATTN_ROLLED, and:
//
//   thread_index, group_index, shared_memory, barrier, shuffle_xor
//   await_earlier_kernels                        for a kernel that may be started ahead of time
//   wave_uniform, in_all_lanes                   a number, or a truth, that all lanes agree on
//   opaque                                       the same number, which the compiler cannot see
//                                                through: what follows from it stays in its loop
//   atomic_max, atomic_or, atomic_claim          on 32-bit words
//   load<T>, store                               at an address that is a multiple of sizeof(T)
//   mul_add, max_number, square_root             on f32
//   exp2, log2, reciprocal                       the same, within two units of the last place
//   pack_halves, low_half, high_half, add_halves, mul_add_halves   on a Word as a pair
//   max_magnitudes<IsBf16>                       the same; a NaN is the greatest
//
// The layer adds load_words, pick_bytes, to_indices, look_up_bytes, kLoadsNeedAlignment,
// kPredicatesLoads and, for each family, a Matrix; see kernels/tiled.h for the simplest.
#pragma once

#include <bit>
#include <cstddef>

#include "backends/simt/tilings.h"

namespace kvattn::simt {

using Word = uint32_t;
using Half = uint16_t;

template <int Count>
struct alignas(Count < 4 ? 4 * Count : 16) Words : std::array<Word, Count> {};

template <int N>
using Constant = std::integral_constant<int, N>;

// A wave's share of a product of blocks, as one lane holds it.
template <int Rows, int Columns>
using LaneSums = std::array<std::array<float, Columns>, Rows>;

namespace {

template <Family, Path = Path::tiles>
struct MatrixOf;

}  // namespace
}  // namespace kvattn::simt
