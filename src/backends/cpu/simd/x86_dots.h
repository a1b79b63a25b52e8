// The integer arithmetics of x86, over the operations of avx2.h or avx512.h.
#pragma once

namespace kvattn::cpu {
namespace {

inline constexpr bool kShortsBeatFloats = true;
// The greatest level that is multiplied as a byte. With VNNI that could be 128, but q8_0 would then
// need two planes of Q or weights, which cost what int16 does.
inline constexpr int kMaxByteLevel = kVnni ? 127 : 16;

struct ShortDots : DotsBase {
  static constexpr int kValues = 2, kCost = kVnni ? 1 : 2;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<I32, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    for_each_product<Rows>(
        rows, stride, strip,
        [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
          sums[row][half] =
              dot_add(as<I16>(levels), as<I16>(splat_word<word>(own)), sums[row][half]);
        });
  }
};

// A sum in two parts for each lane.
KVATTN_INLINE F32 to_float(I16 parts) { return to_float(add_pairs(parts)); }

template <bool UnsignedRows>
struct NarrowByteDots : DotsBase {
  using Sum = I16;
  static constexpr int kCost = 2;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<I16, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    for_each_product<Rows>(
        rows, stride, strip,
        [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
          const auto a = as<U8>(UnsignedRows ? splat_word<word>(own) : levels);
          const auto b = as<I8>(UnsignedRows ? levels : splat_word<word>(own));
          I16 sum = sums[row][half] + dot_pairs(a, b);
          KVATTN_PIN(sum);
          sums[row][half] = sum;
        });
  }
};

// One operand must be unsigned. Without VNNI, Run words are summed in int16 before they are
// widened.
template <bool UnsignedRows, int Run>
struct ByteRunDots : DotsBase {
  static constexpr int kValues = 4, kCost = kVnni ? 1 : 2;
  static constexpr bool kUnsignedRows = UnsignedRows, kBiasesLevels = !UnsignedRows;
  using Narrow = std::conditional_t<kVnni, void, NarrowByteDots<UnsignedRows>>;

  template <int Rows>
  KVATTN_INLINE static void step(Sums<I32, Rows>& sums, const float* rows, ptrdiff_t stride,
                                 const auto& strip) {
    unroll<kStepWords / Run>([&](auto run) KVATTN_LAMBDA {
      Sums<I16, Rows> shorts;
      for_each_product<Rows, run * Run, Run>(
          rows, stride, strip,
          [&](auto word, int row, int half, const float* own, F32 levels) KVATTN_LAMBDA {
            const auto a = as<U8>(UnsignedRows ? splat_word<word>(own) : levels);
            const auto b = as<I8>(UnsignedRows ? levels : splat_word<word>(own));
            if constexpr (kVnni) {
              sums[row][half] = dot_add(a, b, sums[row][half]);
            } else {
              I16& sum = shorts[row][half];
              sum = word % Run == 0 ? dot_pairs(a, b) : sum + dot_pairs(a, b);
              KVATTN_PIN(sum);
              if (word % Run == Run - 1) sums[row][half] += add_pairs(sum);
            }
          });
    });
  }
};

// A word adds at most 2 * 255 * Limit to a lane of int16, or 2 * 127 * 2 * Limit.
template <bool UnsignedRows, int Limit>
using ByteDots = ByteRunDots<UnsignedRows, kVnni || Limit <= 8 ? 8 : 4>;

}  // namespace
}  // namespace kvattn::cpu
