// Unpacks any block format in registers, from its description.
//
// A chunk is the least part of a block that has 32 values and 16 bytes of low bits. Each of those
// bytes holds one or more fields. Bytes reach the lanes in one of two ways:
//
//   along   a lane is a byte of the chunk, and its units are that byte of neighbouring keys
//   across  a lane is a key, and its units are neighbouring bytes of that key
//
// Either way a field then costs a shift and a look-up, for all units at once.
#pragma once

#include "backends/cpu/kernels/math.h"

namespace kvattn::cpu {
namespace {

// A constant vector with make(i) in unit i.
template <class Vector, class Make>
constexpr auto make_units(Make make) {
  std::array<UnitOf<Vector>, kLanes * kUnits<Vector>> units{};
  for (int i = 0; i < std::ssize(units); ++i) units[i] = static_cast<UnitOf<Vector>>(make(i));
  return units;
}

// Sixteen bytes from each of kLanes rows, as four words with a lane for each row.
KVATTN_INLINE Quad gather_quad(const std::byte* const* rows, int64_t offset) {
  Quad quad{load_quads(rows, offset), load_quads(rows + 1, offset), load_quads(rows + 2, offset),
            load_quads(rows + 3, offset)};
  transpose(quad);
  return quad;
}

constexpr int nearest_int(float value) {
  return static_cast<int>(value + (value < 0 ? -0.5F : 0.5F));
}

template <const Format& F>
struct Blocks {
  static constexpr int kBytes = F.block_bytes();
  static constexpr int kFields = 8 / F.low.bits;
  static constexpr int kChunk = std::max(kGroup, 16 * kFields);
  static constexpr int kChunks = F.block_values / kChunk;
  static constexpr int kLowBytes = kChunk / kFields;
  static constexpr int kHighBytes = kChunk * F.high.bits / 8;
  static constexpr int kCodes = 1 << F.code_bits();
  static_assert(F.high.bits <= 1 && kBytes >= 16);

  // ---- Levels ----

  static constexpr float level(int code) {
    return F.levels.empty() ? static_cast<float>(code % kCodes - F.zero) : F.levels[code % kCodes];
  }

  static constexpr float greatest_level() {
    return F.low.bits == 8 ? 128 : std::max(-level(0), level(kCodes - 1));
  }

  // Whether the levels are no integers.
  static constexpr bool kFine = !F.levels.empty() && greatest_level() < 1;
  using Dots = std::conditional_t<kFine, ShortDots, NarrowDots>;

  // The worth of 1 when levels become integers of at most Limit: the step that fits them best.
  template <int Limit>
  static constexpr float kStep = [] {
    float best = 1;
    float least_error = 1;
    for (int top = Limit / 2 + 1; kFine && top <= Limit; ++top) {
      const float step = greatest_level() / static_cast<float>(top);
      float error = 0;
      for (const float exact : F.levels) {
        const float miss = static_cast<float>(nearest_int(exact / step)) * step - exact;
        error += miss * miss;
      }
      if (error >= least_error) continue;
      best = step;
      least_error = error;
    }
    return best;
  }();

  template <int Limit>
  static constexpr int steps(int code) {
    return nearest_int(level(code) / kStep<Limit>);
  }

  // The levels of codes that may have anything in their upper bits: as f32 if a unit is a whole
  // lane, and else in steps of kStep<Limit>.
  template <int Limit, class Vector>
  KVATTN_INLINE static auto levels_of(Vector codes) {
    constexpr bool kWide = kHasWideLookUp && kCodes <= kLanes * kUnits<Vector>;
    const Vector clean = codes & static_cast<UnitOf<Vector>>(kCodes - 1);
    if constexpr (F.levels.empty() && !kWide) {
      const Vector levels = clean - static_cast<UnitOf<Vector>>(F.zero);
      if constexpr (kUnits<Vector> == 1) {
        return to_float(levels);
      } else {
        return levels;
      }
    } else if constexpr (kUnits<Vector> == 1) {
      static constexpr auto kTable = [] {
        std::array<float, 16> table{};
        for (int code = 0; code < 16; ++code) table[code] = level(code);
        return table;
      }();
      return look_up<kCodes>(kTable.data(), codes);
    } else if constexpr (kWide) {
      static constexpr auto kTable = make_units<Vector>(steps<Limit>);
      return look_up<kCodes>(kTable.data(), codes);
    } else {
      static constexpr auto kLow = make_units<I8>(steps<Limit>);
      const auto low = as<Vector>(shuffle_bytes(as<I8>(kLow), as<I8>(clean)));
      if constexpr (kUnits<Vector> == 4) {
        return low;
      } else {
        // The upper byte of each index is 0, which left kLow[0] in the upper byte of `low`.
        static constexpr auto kHigh =
            make_units<I8>([](int i) { return (steps<Limit>(i) >> 8) - kLow[0]; });
        return low + (as<Vector>(shuffle_bytes(as<I8>(kHigh), as<I8>(clean))) << 8);
      }
    }
  }

  // Joins a field with the high bit of element ElementOf(unit), given the byte that holds that bit.
  template <int Limit, auto ElementOf, class Vector>
  KVATTN_INLINE static auto levels_of(Vector field, Vector high_bytes) {
    static constexpr auto kBit = make_units<Vector>([](int i) { return 1 << ElementOf(i) % 8; });
    constexpr UnitOf<Vector> kHighBit = 1 << F.low.bits;
    return levels_of<Limit>(add_where(field & static_cast<UnitOf<Vector>>(kHighBit - 1), kHighBit,
                                      high_bytes, as<Vector>(kBit)));
  }

  static constexpr int element(int byte, int field) {
    return F.low.packing == Packing::split_halves ? byte + 16 * field : byte * kFields + field;
  }

  // ---- Along ----

  // Vector n of a chunk has field n % kFields of the bytes from n / kFields * kLanes on.
  static constexpr int kVectors = kChunk / kLanes;
  static constexpr int position_along(int vector) {
    return vector % kFields * kLowBytes + vector / kFields * kLanes;
  }
  static constexpr auto kOrderAlong =
      make_order<kChunk>([](int p) { return element(p % kLowBytes, p / kLowBytes); });

  // Where a chunk's planes lie, from the start of a row.
  struct Chunk {
    int64_t low, high;
  };
  static constexpr Chunk chunk_at(int64_t block_offset, int chunk) {
    return {block_offset + F.low.offset + chunk * kLowBytes,
            block_offset + F.high.offset + chunk * kHighBytes};
  }

  template <int N, class Vector, int Limit = 0>
  KVATTN_INLINE static auto along(const std::byte* const* rows, Chunk chunk) {
    constexpr int kKeys = kUnits<Vector>;
    constexpr int kFirst = N / kFields * kLanes;
    Places<kKeys> places;
    KVATTN_UNROLL
    for (int key = 0; key < kKeys; ++key) places[key] = rows[key] + chunk.low + kFirst / 16 * 16;
    const Vector bytes = spread_bytes<kFirst % 16 / kLanes, F.low.bits == 8>(places);
    const Vector field = bytes >> N % kFields * F.low.bits;
    if constexpr (F.low.bits == 8 && kKeys == 1) {
      return to_float(bytes);
    } else if constexpr (F.low.bits == 8) {
      return bytes;
    } else if constexpr (F.high.bits == 0) {
      return levels_of<Limit>(field);
    } else {
      constexpr auto element_of = [](int unit) {
        return element(kFirst + unit / kKeys, N % kFields);
      };
      I8 high{};
      unroll<kKeys>([&](auto key) KVATTN_LAMBDA {
        static constexpr auto kPicks = make_units<I8>([=](int byte) {
          const int unit = byte * kKeys / 4;
          return unit % kKeys == decltype(key)::value ? element_of(unit) / 8 : -1;
        });
        high |= shuffle_bytes(repeat_bytes<kHighBytes>(rows[key] + chunk.high), as<I8>(kPicks));
      });
      return levels_of<Limit, element_of>(field, as<Vector>(high));
    }
  }

  // The same values as the reference decoder's, in kOrderAlong.
  static void to_floats(const std::byte* row, int size, float* out) {
    for (const std::byte* end = row + F.row_bytes(size); row != end; row += kBytes) {
      const F32 scale = splat_f16(row);
      const F32 minimum = splat_f16(row + F.minimum_offset);
      KVATTN_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk, out += kChunk) {
        unroll<kVectors>([&](auto n) KVATTN_LAMBDA {
          const F32 levels = along<n, I32>(&row, chunk_at(0, chunk));
          store(out + position_along(n),
                F.has_minimum() ? mul_add(levels, scale, minimum) : levels * scale);
        });
      }
    }
  }

  // ---- Across ----

  using Levels = typename Dots::Levels;
  // Vector n of a chunk has field n % kWordFields of the units of word n / kWordFields.
  static constexpr int kWordFields = 4 / kUnits<Levels> * kFields;
  static constexpr int element_across(int position) {
    const int vector = position / kUnits<Levels>;
    const int unit_byte = position % kUnits<Levels> * (4 / kUnits<Levels>);
    return element(vector / kWordFields * 4 + unit_byte + vector % kWordFields / kFields,
                   vector % kFields);
  }
  static constexpr auto kOrderAcross = make_order<kChunk>(element_across);

  // `low` is the quad that holds the vector's word, and `high` the chunk's words of high bits.
  template <int N, int Limit>
  KVATTN_INLINE static Levels across(const Quad& low, const F32* high) {
    const auto word = as<Levels>(low[N / kWordFields % 4]);
    const Levels field = word >> N % kWordFields * F.low.bits;
    if constexpr (F.low.bits == 8 && N % kWordFields == kWordFields - 1) {
      return field;
    } else if constexpr (F.low.bits == 8) {
      return as<Levels>(as<U32>(word) << 8) >> 8;
    } else if constexpr (F.high.bits == 0) {
      return levels_of<Limit>(field);
    } else {
      constexpr auto element_of = [](int unit) {
        return element_across(N * kUnits<Levels> + unit % kUnits<Levels>);
      };
      static constexpr auto kPicks = make_units<I8>([=](int byte) {
        return byte % 16 / 4 * 4 + element_of(byte * kUnits<Levels> / 4) / 8 % 4;
      });
      const I8 bytes = shuffle_bytes(as<I8>(high[element_of(0) / 32]), as<I8>(kPicks));
      return levels_of<Limit, element_of>(field, as<Levels>(bytes));
    }
  }
};

}  // namespace
}  // namespace kvattn::cpu
