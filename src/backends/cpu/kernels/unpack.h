// Unpacks block formats to a Tile of their own levels, which loses nothing but a table's rounding.
// A chunk's bytes are first transposed, so that each lane has four that its sum needs:
//
//   K   a lane is a key, with four neighbouring bytes of its chunk
//   V   a lane is one byte of the chunk, from four neighbouring keys
//
// Each field of those bytes then costs a shift, a mask and perhaps a look-up. In int16, bytes 0 and
// 2 make one word, and bytes 1 and 3 the next.
#pragma once

#include "backends/cpu/kernels/blocks.h"

namespace kvattn::cpu {
namespace {

// The f16 at `offset` in each of kLanes rows.
KVATTN_INLINE LaneShorts gather_halves(const std::byte* const* rows, int64_t offset) {
  LaneShorts halves{};
  unroll<kLanes>([&](int key) KVATTN_LAMBDA {
    halves[key] = read<int16_t>(rows[key] + offset);
  });
  return halves;
}

// Walks the blocks of kLanes keys at a time, and fills the tile's scales and minima. Calls
// visit(rows, first key, block, its offset, its scales, their bits), then finish(first key).
template <class Visit, class Finish>
KVATTN_INLINE void for_each_block(const UnpackJob& job, int work, Visit visit, Finish finish) {
  const Tile tile = job.tile;
  const int64_t block_bytes = job.levels.block_bytes;
  const F32 step = splat(job.levels.step);
  // Levels are centred on 0, where rounding their multipliers matters least.
  const F32 centre = splat(static_cast<float>(job.levels.limit));
  for (ptrdiff_t first = 0; first < job.rows.count; first += kLanes) {
    job.prefetcher.advance(work * tile.blocks);
    int64_t offset = job.rows.head_offset;
    ptrdiff_t block = 0;
    do {
      const std::byte* const* rows = opaque(job.rows.tokens + first);
      const LaneShorts halves = gather_halves(rows, offset);
      const F32 scales = load_f16(&halves) * step;
      store(tile.scales + block * kTileKeys + first, scales);
      if (tile.minima != nullptr) {
        const LaneShorts minima = gather_halves(rows, offset + 2);
        store(tile.minima + block * kTileKeys + first, mul_add(scales, centre, load_f16(&minima)));
      }
      visit(rows, first, block, offset, scales, halves);
      offset += block_bytes;
    } while (++block < tile.blocks);
    finish(first);
  }
}

// Turns bytes of low bits into levels, for a multiplier's Dots. Fine: a table needs both its bytes.
template <Layout L, class Dots, bool Fine>
class LevelDecoder {
 public:
  static constexpr int kWords = 4 / Dots::kValues;  // that each field makes
  using Words = std::array<I8, kWords>;

  KVATTN_INLINE explicit LevelDecoder(const BlockLevels& levels)
      : limit_(I8{} + static_cast<int8_t>(levels.limit)),
        low_table_(repeat_16_bytes(levels.low_bytes.data())),
        high_table_(repeat_16_bytes(levels.high_bytes.data())) {}

  template <int Field>
  KVATTN_INLINE static I8 field(I8 bytes) {
    if constexpr (L.low_bits == 8) return bytes;
    return as<I8>(as<U32>(bytes) >> Field * L.low_bits) & static_cast<int8_t>((1 << L.low_bits) - 1);
  }

  // Byte i of the result gains the high bit of element ElementOf(i), from byte ByteOf(i) among its
  // 16 of `high`.
  template <auto ElementOf, auto ByteOf>
  KVATTN_INLINE static I8 with_high_bit(I8 codes, I8 high) {
    static constexpr auto kPicks = make_elements<I8>(ByteOf);
    static constexpr auto kBits = make_elements<I8>([](int i) { return 1 << ElementOf(i) % 8; });
    return add_where(codes, 1 << L.low_bits, shuffle_bytes(high, as<I8>(kPicks)), as<I8>(kBits));
  }

  // With `signs`, levels are negated where that is negative.
  template <class... Signs>
  [[nodiscard]] KVATTN_INLINE Words words(I8 codes, Signs... signs) const {
    const I8 levels = L.has_table       ? shuffle_bytes(low_table_, codes)
                      : L.low_bits == 8 ? codes
                                        : wrapping_add(codes, -limit_);
    if constexpr (Dots::kValues == 4) {
      I8 bytes = levels;
      ((bytes = with_sign(bytes, signs)), ...);
      return {Dots::kBiasesLevels ? wrapping_add(bytes, limit_) : bytes};
    } else if constexpr (Fine) {
      const auto low = as<U16>(levels);
      const auto high = as<U16>(shuffle_bytes(high_table_, codes));
      return {as<I8>((low & 0xFF) | high << 8), as<I8>(low >> 8 | (high & 0xFF00))};
    } else {
      return {as<I8>(as<I16>(as<U16>(levels) << 8) >> 8), as<I8>(as<I16>(levels) >> 8)};
    }
  }

 private:
  I8 limit_, low_table_, high_table_;
};

// The byte, among a lane's four, that has a place in its words.
template <int Values>
constexpr int byte_at(int place) {
  return Values == 4 ? place : place % 2 * 2 + place / 2;
}

// ---- K ----

template <Layout L, int Values>
constexpr int key_element(int position) {
  return L.element(position % 16 / 4 * 4 + byte_at<Values>(position % 4), position / 16);
}

// One chunk of kLanes keys.
template <Layout L, class Decoder>
KVATTN_INLINE void unpack_key_chunk(const Decoder& decoder, const std::byte* const* rows, int64_t low,
                                    int64_t high, float* to) {
  Quad quad{load_quads(rows, low), load_quads(rows + 1, low), load_quads(rows + 2, low),
            load_quads(rows + 3, low)};
  transpose(quad);
  std::array<I32, (L.chunk_values() + 31) / 32> high_bits;
  for (size_t i = 0; L.has_high_bit && i < high_bits.size(); ++i) {
    high_bits[i] = make_lanes(
        [&](int key) KVATTN_LAMBDA { return read<int32_t>(rows[key] + high + 4 * i); });
  }
  unroll<4 * L.fields()>([&](auto n) KVATTN_LAMBDA {
    constexpr int kWord = n / L.fields();
    constexpr int kField = n % L.fields();
    I8 codes = Decoder::template field<kField>(as<I8>(quad[kWord]));
    if constexpr (L.has_high_bit) {
      constexpr auto element_of = [](int i) { return L.element(4 * kWord + i % 4, kField); };
      constexpr auto byte_of = [](int i) { return i % 16 / 4 * 4 + L.element(4 * kWord + i % 4, kField) / 8 % 4; };
      codes = Decoder::template with_high_bit<element_of, byte_of>(
          codes, as<I8>(high_bits[element_of(0) / 32]));
    }
    const auto words = decoder.words(codes);
    KVATTN_UNROLL
    for (int i = 0; i < Decoder::kWords; ++i)
      store(to + ((4 * kField + kWord) * Decoder::kWords + i) * kStrip, as<F32>(words[i]));
  });
}

template <Layout L, class Dots, bool Fine>
void unpack_keys(const UnpackJob& job) {
  constexpr int kBlockWords = L.block_values / Dots::kValues;
  const LevelDecoder<L, Dots, Fine> decoder(job.levels);
  const Tile tile = job.tile;
  const int64_t low = job.levels.low_offset;
  const int64_t high = job.levels.high_offset;
  F32 powers{};
  const auto visit = [&](const std::byte* const* rows, size_t first, ptrdiff_t block, int64_t offset, F32 scales, LaneShorts /*bits*/) KVATTN_LAMBDA {
    powers = mul_add(scales * scales, scales * scales, powers);
    float* to = tile.words + (first / kStrip * tile.strip_words + block * kBlockWords) * kStrip + first % kStrip;
#pragma GCC unroll 2
    for (int chunk = 0; chunk < L.chunks(); ++chunk) {
      unpack_key_chunk<L>(decoder, rows, opaque(offset + low + chunk * 16), offset + high + chunk * 2 * L.fields(),
                          to + chunk * kBlockWords / L.chunks() * kStrip);
    }
  };
  for_each_block(job, 5 * kBlockWords, visit, [&](ptrdiff_t first) KVATTN_LAMBDA {
    store(tile.magnitudes + first, abs(square_root(square_root(std::exchange(powers, F32{})))));
  });
}

// ---- V ----

template <Layout L>
constexpr int value_element(int position) {
  return L.element(interleaved_byte(position % 16), position / 16);
}

// A weight's rounding error should meet a value, not a level, which may be large where the value is
// small. So as much of a minimum as the levels can cancel goes with the rounded weights.
inline void split_minima(const UnpackJob& job) {
  const Tile tile = job.tile;
  const F32 limit = splat(static_cast<float>(job.levels.limit));
  for (int block = 0; block < tile.blocks; ++block) {
    for (int at = block * kTileKeys, end = at + job.rows.count; at < end; at += kLanes) {
      const F32 minima = load(tile.minima + at);
      const F32 scales = load(tile.magnitudes + at);
      const F32 shifts = -max(-limit, -max(-limit, minima / (scales + kTiny)));
      store(tile.shifts + at, shifts);
      store(tile.minima + at, mul_add(-shifts, scales, minima));
    }
  }
}

// One chunk of four keys. place(p) is where their words go for position p.
template <Layout L, class Decoder, class Place, class... Signs>
KVATTN_INLINE void unpack_value_chunk(const Decoder& decoder, const std::byte* const* tokens, int64_t low,
                                      int64_t high, Place place, Signs... signs) {
  constexpr int kVectors = 16 / kLanes;  // that each field fills
  std::array<const std::byte*, 4> rows;
  for (int i = 0; i < 4; ++i) rows[byte_at<4 / Decoder::kWords>(i)] = tokens[i];
  const std::array<I8, kVectors> bytes = interleave_rows(rows, low);
  unroll<kVectors * L.fields()>([&](auto n) KVATTN_LAMBDA {
    constexpr int kFirst = n % kVectors * kLanes + n / kVectors * 16;
    I8 codes = Decoder::template field<n / kVectors>(bytes[n % kVectors]);
    if constexpr (L.has_high_bit) {
      // Each 128 bits get the one word of each key that they need.
      const I32 words = make_lanes([&](int lane) KVATTN_LAMBDA {
        return read<int32_t>(rows[lane % 4] + high + value_element<L>(kFirst + lane) / 32 * 4);
      });
      constexpr auto element_of = [](int i) { return value_element<L>(kFirst + i / 4); };
      constexpr auto byte_of = [](int i) { return i % 4 * 4 + value_element<L>(kFirst + i / 4) / 8 % 4; };
      codes = Decoder::template with_high_bit<element_of, byte_of>(codes, as<I8>(words));
    }
    const auto words = decoder.words(codes, signs...);
    KVATTN_UNROLL
    for (int i = 0; i < Decoder::kWords; ++i) store(place(kFirst) + i * kStrip, as<F32>(words[i]));
  });
}

template <Layout L, class Dots, bool Fine>
void unpack_values(const UnpackJob& job) {
  const LevelDecoder<L, Dots, Fine> decoder(job.levels);
  const Tile tile = job.tile;
  const int64_t low = job.levels.low_offset;
  const int64_t high = job.levels.high_offset;
  const auto visit = [&](const std::byte* const* rows, size_t first, ptrdiff_t block, int64_t offset, F32 scales, LaneShorts bits) KVATTN_LAMBDA {
    store(tile.magnitudes + block * kTileKeys + first, abs(scales));
    // Unsigned weights cannot carry the sign of a scale, so the levels do.
    const auto signs = as<std::array<int32_t, kLanes / 4>>(__builtin_convertvector(bits >> 8 | 1, LaneBytes));
    float* words = opaque(tile.words + block * L.block_values * tile.strip_words + first / Dots::kValues * kStrip);
    unroll<kLanes / 4 * L.chunks()>([&](auto n) KVATTN_LAMBDA {
      constexpr int kKey = n / L.chunks() * 4;
      constexpr int kChunk = n % L.chunks();
      const auto place = [&](int position) KVATTN_LAMBDA {
        position += kChunk * L.chunk_values();
        return words + (position / kStrip * ptrdiff_t{tile.strip_words} + kKey / Dots::kValues) * kStrip + position % kStrip;
      };
      const auto unpack = [&](auto... own_signs) KVATTN_LAMBDA {
        unpack_value_chunk<L>(decoder, rows + kKey, offset + low + kChunk * 16, offset + high + kChunk * 2 * L.fields(), place, own_signs...);
      };
      if constexpr (Dots::kUnsignedRows) {
        unpack(as<I8>(splat(signs[kKey / 4])));
      } else {
        unpack();
      }
    });
  };
  for_each_block(job, 5 * L.block_values / Dots::kValues, visit, [](ptrdiff_t /*first*/) {});
  if (tile.shifts != nullptr) split_minima(job);
}

}  // namespace
}  // namespace kvattn::cpu
