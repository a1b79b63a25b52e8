// NVIDIA's instructions, one to a function. See simt/vocabulary.h.
#pragma once

#include "backends/simt/vocabulary.h"

#define KVATTN_DEVICE __device__ __forceinline__
#define KVATTN_LAMBDA __attribute__((always_inline))
#define KVATTN_UNROLL _Pragma("unroll")
#define KVATTN_ROLLED _Pragma("unroll 1")

namespace kvattn::simt {
namespace {

// Whether this pass of the compiler is for a device that has the family.
constexpr bool is_compiled([[maybe_unused]] Family family) {
#ifdef __CUDA_ARCH__
  return family == Family::tiled || (family == Family::mma && __CUDA_ARCH__ >= 800);
#else
  return false;
#endif
}

constexpr unsigned kWholeWarp = 0xFFFFFFFF;

template <class Arguments>
KVATTN_DEVICE const Arguments& in_place(const Arguments& arguments) {
  return arguments;
}

KVATTN_DEVICE int thread_index() { return threadIdx.x; }
KVATTN_DEVICE int group_index() { return blockIdx.x; }
KVATTN_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(16) std::byte kvattn_shared[];
  return kvattn_shared;
}
KVATTN_DEVICE void barrier() { __syncthreads(); }
KVATTN_DEVICE int wave_uniform(int value) { return value; }
KVATTN_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
KVATTN_DEVICE float shuffle_xor(float value, int lanes) {
  return __shfl_xor_sync(kWholeWarp, value, lanes);
}

KVATTN_DEVICE void atomic_max(int32_t* word, int32_t value) { atomicMax(word, value); }
KVATTN_DEVICE void atomic_or(Word* word, Word value) { atomicOr(word, value); }
KVATTN_DEVICE bool atomic_claim(int32_t* word, int32_t value) {
  return atomicCAS(word, 0, value) == 0;
}

template <class T>
KVATTN_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}
template <class T>
KVATTN_DEVICE void store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

KVATTN_DEVICE float mul_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
KVATTN_DEVICE float max_number(float a, float b) { return fmaxf(a, b); }
KVATTN_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
KVATTN_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
KVATTN_DEVICE float log2(float x) { return __log2f(x); }
KVATTN_DEVICE float square_root(float x) { return __fsqrt_rn(x); }

KVATTN_DEVICE Word pack_halves(float low, float high) {
  Word pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}
KVATTN_DEVICE float low_half(Word pair) {
  float value;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a;}" : "=f"(value) : "r"(pair));
  return value;
}
KVATTN_DEVICE float high_half(Word pair) {
  float value;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, b;}" : "=f"(value) : "r"(pair));
  return value;
}
KVATTN_DEVICE Word add_halves(Word a, Word b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
KVATTN_DEVICE Word mul_add_halves(Word a, Word b, Word c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
KVATTN_DEVICE Word max_shorts(Word a, Word b) { return __vmaxu2(a, b); }

KVATTN_DEVICE Word prmt(Word low, Word high, Word selectors) {
  return __byte_perm(low, high, selectors);
}

KVATTN_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

template <bool Transposed>
KVATTN_DEVICE Words<4> ldmatrix_x4(const Half* row) {
  Words<4> m;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

KVATTN_DEVICE std::array<float, 4> mma_m16n8k16(const Words<4>& a, const Words<2>& b,
                                                std::array<float, 4> c) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  return c;
}

// Copies `count` bytes from global to shared memory, and zeros up to Bytes.
template <int Bytes>
KVATTN_DEVICE void cp_async(std::byte* to, const std::byte* from, int count) {
  if constexpr (Bytes == 16) {  // the one size that can pass by the first-level cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(count), "n"(Bytes)
                 : "memory");
  }
}
KVATTN_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
KVATTN_DEVICE void sync_warp() { __syncwarp(); }

}  // namespace
}  // namespace kvattn::simt
