// Stands in for <metal_stdlib>, with only what the kernels use. It serves two compilers:
//
// - Any, to run the kernels. Address spaces are then defined away.
// - Clang with KVATTN_STRICT, only to check them. Address spaces are then kept apart, as by
// Apple's.
#pragma once

// NOLINTBEGIN: it imitates another language.
#ifdef KVATTN_STRICT
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define KVATTN_CONSTANT(name, index) extern constant int name
#else
#define device
#define constant const
#define threadgroup
#define KVATTN_CONSTANT(name, index) const int& name = stand_in::constants[index]
#endif
#define thread
#define kernel
#define METAL_FUNC inline

#define KVATTN_STAND_IN
#define KVATTN_GROUP_MEMORY
#define KVATTN_UNROLL
#define KVATTN_READS(Type, from) stand_in::access(from, sizeof(Type), alignof(Type), false)
#define KVATTN_WRITES(Type, to) stand_in::access(to, sizeof(Type), alignof(Type), true)

#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif
#ifndef FLT_MAX
#define FLT_MAX __FLT_MAX__
#endif

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using half = _Float16;

// What the emulator supplies.
namespace stand_in {

extern int constants[];
void access(const device void* address, ulong bytes, ulong alignment, bool writes);
void barrier();
float shuffle_xor(float value, int lanes);
bool all(bool holds);

// A lane's two values of each matrix.
struct Product {
  float a[2], b[2], c[2];
};
void multiply(Product& product);
// Where the first of them lies, as row * 8 + column.
int cell();

template <typename T, int Count>
struct Vector {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};

}  // namespace stand_in

namespace metal {

template <typename T, int Count>
using vec = typename stand_in::Vector<T, Count>::Type;
using char4 = vec<signed char, 4>;
using uchar4 = vec<uchar, 4>;
using ushort2 = vec<ushort, 2>;
using ushort4 = vec<ushort, 4>;
using uint2 = vec<uint, 2>;
using uint4 = vec<uint, 4>;
using ulong2 = vec<ulong, 2>;
using half2 = vec<half, 2>;
using half4 = vec<half, 4>;
using float2 = vec<float, 2>;

template <typename To, typename From>
inline To as_type(From from) {
  return __builtin_bit_cast(To, from);
}

#ifdef KVATTN_STRICT  // where a class cannot be copied out of an address space
template <int Count>
using PackedShorts = vec<ushort, Count>;
#else
template <int Count>
struct PackedShorts {
  explicit PackedShorts(vec<ushort, Count> from) { __builtin_memcpy(shorts, &from, sizeof from); }
  explicit operator vec<ushort, Count>() const { return as_type<vec<ushort, Count> >(*this); }
  ushort shorts[Count];
};
#endif
using packed_ushort2 = PackedShorts<2>;
using packed_ushort4 = PackedShorts<4>;

// Each has a twin for half, so that a call which is ambiguous in Metal is ambiguous here.
#define KVATTN_MATH(Result, name, builtin)                       \
  inline Result name(float x) { return __builtin_##builtin(x); } \
  Result name(half x) = delete;
KVATTN_MATH(float, fabs, fabsf)
KVATTN_MATH(float, round, roundf)
KVATTN_MATH(float, sqrt, sqrtf)
KVATTN_MATH(float, exp2, exp2f)
KVATTN_MATH(float, log2, log2f)
KVATTN_MATH(bool, isnan, isnan)
KVATTN_MATH(bool, isfinite, isfinite)
namespace fast {
KVATTN_MATH(float, exp2, exp2f)
}
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
half fma(half a, half b, half c) = delete;
inline float fmax(float a, float b) { return b > a || isnan(a) ? b : a; }
half fmax(half a, half b) = delete;
inline uint clz(uint x) { return x == 0 ? 32 : __builtin_clz(x); }
int clz(int x) = delete;
inline uint ctz(uint x) { return x == 0 ? 32 : __builtin_ctz(x); }
int ctz(int x) = delete;
inline uint popcount(uint x) { return __builtin_popcount(x); }
int popcount(int x) = delete;

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) { stand_in::barrier(); }
inline float simd_shuffle_xor(float value, ushort lanes) {
  return stand_in::shuffle_xor(value, lanes);
}
inline bool simd_all(bool holds) { return stand_in::all(holds); }

// A fiber runs alone, so these need no more than this.
enum memory_order { memory_order_relaxed };
struct atomic_int {
  int value;
};
struct atomic_uint {
  uint value;
};
inline uint atomic_load_explicit(threadgroup atomic_uint* word, memory_order) {
  return word->value;
}
inline void atomic_store_explicit(threadgroup atomic_uint* word, uint value, memory_order) {
  word->value = value;
}
inline void atomic_fetch_or_explicit(threadgroup atomic_uint* word, uint bits, memory_order) {
  word->value |= bits;
}
inline void atomic_fetch_max_explicit(threadgroup atomic_uint* word, uint value, memory_order) {
  if (value > word->value) word->value = value;
}
inline bool atomic_compare_exchange_weak_explicit(device atomic_int* word, thread int* expected,
                                                  int value, memory_order, memory_order) {
  const bool matches = word->value == *expected;
  *expected = word->value;
  if (matches) word->value = value;
  return matches;
}

template <typename T, int Columns, int Rows>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "Metal has no other shape");
  using Elements = T[2];

 public:
  Elements& thread_elements() { return elements_; }

 private:
  Elements elements_ = {T(NAN), T(NAN)};
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <typename T>
inline void simdgroup_load(simdgroup_matrix<T, 8, 8>& to, const threadgroup T* from, ulong stride,
                           ulong2 origin, bool transposed) {
  const ulong cell = stand_in::cell();
  for (ulong i = 0; i < 2; ++i) {
    const ulong y = transposed ? cell % 8 + i : cell / 8;
    const ulong x = transposed ? cell / 8 : cell % 8 + i;
    to.thread_elements()[i] = from[(origin[1] + y) * stride + origin[0] + x];
  }
}

template <typename T>
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8& a,
                                          simdgroup_matrix<T, 8, 8>& b, simdgroup_float8x8& c) {
  stand_in::Product product = {{a.thread_elements()[0], a.thread_elements()[1]},
                               {float(b.thread_elements()[0]), float(b.thread_elements()[1])},
                               {c.thread_elements()[0], c.thread_elements()[1]}};
  stand_in::multiply(product);
  d.thread_elements()[0] = product.c[0];
  d.thread_elements()[1] = product.c[1];
}

}  // namespace metal
// NOLINTEND
