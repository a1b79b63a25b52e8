// AArch64's NEON, with dotprod and i8mm if the file is built for them. portable.h and avx2.h
// define the operations.
#pragma once

#include <arm_neon.h>

// Keeps a value whole, in a vector register.
#define KVATTN_PIN(value) asm("" : "+w"(value))

#include "backends/cpu/simd/vectors.h"

namespace kvattn::cpu {
namespace {

inline constexpr int kRegisters = 32;

KVATTN_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
KVATTN_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
KVATTN_INLINE F32 max_magnitude(F32 a, F32 b) { return as<F32>(vmaxq_s32(as<I32>(a), as<I32>(b))); }
KVATTN_INLINE unsigned differing_lanes(I32 a, I32 b) {
  return vaddvq_s32((a != b) & I32{1, 2, 4, 8});
}
KVATTN_INLINE F32 load_f16(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
KVATTN_INLINE F32 load_bf16(const void* from) {
  return as<F32>(vshll_n_u16(read<uint16x4_t>(from), 16));
}
KVATTN_INLINE LaneShorts load_signed_bytes(const void* from) {
  return as<LaneShorts>(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}
KVATTN_INLINE F32 splat_f16(const void* from) {
  return vcvt_f32_f16(as<float16x4_t>(vdup_n_u16(read<uint16_t>(from))));
}
KVATTN_INLINE I32 widen_bytes(const void* from) {
  return vmovl_s16(as<int16x4_t>(load_signed_bytes(from)));
}
KVATTN_INLINE I32 round_to_ints(F32 value) { return vcvtnq_s32_f32(value); }

KVATTN_INLINE I16 pack_shorts(I32 a, I32 b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
template <bool Unsigned>
KVATTN_INLINE I8 pack_bytes(const std::array<I32, 4>& ints) {
  const I16 a = pack_shorts(ints[0], ints[1]);
  const I16 b = pack_shorts(ints[2], ints[3]);
  return Unsigned ? as<I8>(vqmovun_high_s16(vqmovun_s16(a), b))
                  : as<I8>(vqmovn_high_s16(vqmovn_s16(a), b));
}

KVATTN_INLINE U32 join_halves(U32 low, U32 high) { return vbslq_u32(U32{} + 0xFFFF, low, high); }

// ---- Moving bytes ----

KVATTN_INLINE I8 repeat_16_bytes(const void* from) { return read<I8>(from); }

KVATTN_INLINE I8 shuffle_bytes(I8 table, I8 indices) {
  return vqtbl1q_s8(table, as<uint8x16_t>(indices));
}

KVATTN_INLINE F32 load_quads(const std::byte* const* rows, int64_t offset) {
  return read<F32>(rows[0] + offset);
}

KVATTN_INLINE std::array<I8, 4> interleave_rows(const std::array<const std::byte*, 4>& rows,
                                                int64_t offset) {
  const int8x16x2_t a = vzipq_s8(read<I8>(rows[0] + offset), read<I8>(rows[1] + offset));
  const int8x16x2_t b = vzipq_s8(read<I8>(rows[2] + offset), read<I8>(rows[3] + offset));
  const int16x8x2_t low = vzipq_s16(as<I16>(a.val[0]), as<I16>(b.val[0]));
  const int16x8x2_t high = vzipq_s16(as<I16>(a.val[1]), as<I16>(b.val[1]));
  return {as<I8>(low.val[0]), as<I8>(low.val[1]), as<I8>(high.val[0]), as<I8>(high.val[1])};
}
constexpr int interleaved_byte(int lane) { return lane; }

KVATTN_INLINE I8 add_where(I8 bytes, int8_t value, I8 source, I8 bit) {
  return bytes | (((source & bit) != 0) & value);
}

KVATTN_INLINE I8 with_sign(I8 bytes, I8 signs) { return vmulq_s8(bytes, signs >> 7 | 1); }

template <int Entries>
KVATTN_INLINE F32 look_up(const float* table, I32 indices) {
  const auto bytes = as<uint8x16_t>((indices & (Entries - 1)) * 0x04040404 + 0x03020100);
  const auto* entries = reinterpret_cast<const uint8_t*>(table);
  if constexpr (Entries <= 8) return as<F32>(vqtbl2q_u8(vld1q_u8_x2(entries), bytes));
  return as<F32>(vqtbl4q_u8(vld1q_u8_x4(entries), bytes));
}

// ---- Dot products ----

inline constexpr bool kShortsBeatFloats = false;

// Widening multiplies, on a word's first values and then on its second ones.
struct ShortDots : DotsBase {
  static constexpr int kValues = 2, kCost = 2;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<I32, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    for_each_product<Rows>(
        rows, stride, strip,
        [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
          constexpr int kFirst = word % 4 * 2;
          const auto words = as<I16>(four_words<word>(own));
          const I16 apart =
              KVATTN_SHUFFLE(as<I16>(levels), as<I16>(levels), 0, 2, 4, 6, 1, 3, 5, 7);
          const I32 sum = vmlal_laneq_s16(sums[row][half], vget_low_s16(apart), words, kFirst);
          sums[row][half] = vmlal_high_laneq_s16(sum, apart, words, kFirst + 1);
        });
  }
};

#if defined(__ARM_FEATURE_DOTPROD) && !defined(KVATTN_PLAIN_NEON)

inline constexpr int kMaxByteLevel = 128;

// dotprod cannot mix signed bytes with unsigned ones.
template <bool Unsigned>
struct SameSignDots : DotsBase {
  static constexpr int kValues = 4, kCost = 1;
  static constexpr bool kUnsignedRows = Unsigned, kBiasesLevels = Unsigned;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<I32, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    for_each_product<Rows>(
        rows, stride, strip,
        [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
          I32& sum = sums[row][half];
          if (row >= kPairedRows<Rows>) {
            constexpr int kLane = word % 4;
            const auto words = as<I8>(four_words<word>(own));
            sum = Unsigned
                      ? as<I32>(vdotq_laneq_u32(as<U32>(sum), as<U8>(levels), as<U8>(words), kLane))
                      : as<I32>(vdotq_laneq_s32(sum, as<I8>(levels), words, kLane));
          } else if (word % 2 == 0) {
            const float* pair = rows + row / 2 * 2 * stride + word / 4 * 4;
            const F32 next = word_of<word | 1>(strip, half);
            sum = multiply_2x2(sum, zip_halves(word % 4 / 2, load(pair), load(pair + stride)),
                               row % 2 == 0 ? vzip1q_f32(levels, next) : vzip2q_f32(levels, next));
          }
        });
  }

  template <int Rows>
  KVATTN_INLINE static void finish(Sums<I32, Rows>& sums) {
    unroll<kPairedRows<Rows>>([&](int n) KVATTN_LAMBDA {
      I32& first = sums[n / 2 * 2][n % 2];
      I32& second = sums[n / 2 * 2 + 1][n % 2];
      const F32 low = zip_halves(0, as<F32>(first), as<F32>(second));
      second = as<I32>(zip_halves(1, as<F32>(first), as<F32>(second)));
      first = as<I32>(low);
    });
  }

 private:
  KVATTN_INLINE static F32 zip_halves(int half, F32 a, F32 b) {
    return half == 0 ? KVATTN_SHUFFLE(a, b, 0, 1, 4, 5) : KVATTN_SHUFFLE(a, b, 2, 3, 6, 7);
  }

  // i8mm multiplies two words of two rows by those of two lanes. Until finish(), a pair's first row
  // has the sums of both rows for lanes 0 and 1, and its second those for lanes 2 and 3.
#ifdef __ARM_FEATURE_MATMUL_INT8
  template <int Rows>
  static constexpr int kPairedRows = Rows < 4 ? 0 : Rows;  // fewer do not repay the shuffles

  KVATTN_INLINE static I32 multiply_2x2(I32 sum, F32 rows, F32 levels) {
    return Unsigned ? as<I32>(vmmlaq_u32(as<U32>(sum), as<U8>(rows), as<U8>(levels)))
                    : as<I32>(vmmlaq_s32(sum, as<I8>(rows), as<I8>(levels)));
  }
#else
  template <int Rows>
  static constexpr int kPairedRows = 0;

  KVATTN_INLINE static I32 multiply_2x2(I32 /*sum*/, F32 /*rows*/, F32 /*levels*/) {
    __builtin_trap();
  }
#endif
};

template <bool UnsignedRows, int Limit>
using ByteDots = SameSignDots<UnsignedRows>;

#else

inline constexpr int kMaxByteLevel = 0;
template <bool UnsignedRows, int Limit>
using ByteDots = void;

#endif

}  // namespace
}  // namespace kvattn::cpu
