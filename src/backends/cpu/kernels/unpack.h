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

// Copies the f16 at `offset` in each block to [block][key].
inline void gather_halves(const UnpackJob& job, int64_t offset, int16_t* out) {
  constexpr int kKeys = 8;
  using Halves [[gnu::vector_size(2 * kKeys)]] = int16_t;
  const int64_t block_bytes = job.levels.block_bytes;
  const int64_t begin = job.rows.head_offset + offset;
  const int64_t end = begin + job.tile.blocks * block_bytes;
  const std::byte* const* tokens = job.rows.tokens;
  for (const auto* last = tokens + job.rows.count; tokens != last; tokens += kKeys, out += kKeys) {
    std::array<const std::byte*, kKeys> rows;
    unroll<kKeys>([&](int key) KVATTN_LAMBDA { rows[key] = opaque(tokens[key]); });
    int16_t* to = out;
    for (int64_t at = begin; at != end; at = opaque(at + block_bytes), to += kTileKeys) {
      Halves halves{};
      unroll<kKeys>([&](int key) KVATTN_LAMBDA {
        halves[key] = read<int16_t>(rows[key] + at);
        KVATTN_PIN(halves);
      });
      write(to, halves);
    }
  }
}

// Fills the tile's scales and minima. Calls visit(index, scales) for each four vectors of them.
template <class Visit>
KVATTN_INLINE void unpack_scales(const UnpackJob& job, Visit visit) {
  const Tile tile = job.tile;
  auto* halves = reinterpret_cast<int16_t*>(job.scratch);
  const auto for_each_quad = [&, count = job.rows.count](auto convert) KVATTN_LAMBDA {
    for (ptrdiff_t key = 0; key < count; key += 4 * kLanes) {
      for (ptrdiff_t at = key; at < ptrdiff_t{tile.blocks} * kTileKeys; at += kTileKeys)
        convert(at);
    }
  };
  job.prefetcher.advance(job.rows.count * tile.blocks);
  gather_halves(job, 0, halves);
  for_each_quad([&, step = splat(job.levels.step)](ptrdiff_t at) KVATTN_LAMBDA {
    Quad scales;
    unroll<4>([&](int i) KVATTN_LAMBDA {
      scales[i] = load_f16(halves + at + i * kLanes) * step;
      store(tile.scales + at + i * kLanes, scales[i]);
    });
    visit(at, scales);
  });
  if (tile.minima == nullptr) return;
  gather_halves(job, job.levels.minimum_offset, halves);
  // Levels are centred on 0, where rounding their multipliers matters least.
  for_each_quad(
      [&, centre = splat(static_cast<float>(job.levels.limit))](ptrdiff_t first) KVATTN_LAMBDA {
        for (ptrdiff_t at = first; at < first + 4 * kLanes; at += kLanes)
          store(tile.minima + at, mul_add(load(tile.scales + at), centre, load_f16(halves + at)));
      });
}

// Turns bytes of low bits into levels, for a multiplier's Dots. A wide table has 16-bit levels.
template <Layout L, class Dots, bool WideTable>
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
    return as<I8>(as<U32>(bytes) >> Field * L.low_bits) &
           static_cast<int8_t>((1 << L.low_bits) - 1);
  }

  // Byte i of the result gains the high bit of element ElementOf(i), from byte ByteOf(i) among its
  // 16 of `high`.
  template <auto ElementOf, auto ByteOf>
  KVATTN_INLINE static I8 with_high_bit(I8 codes, I8 high) {
    static constexpr auto kPicks = make_elements<I8>(ByteOf);
    static constexpr auto kBits = make_elements<I8>([](int i) { return 1 << ElementOf(i) % 8; });
    return add_where(codes, 1 << L.low_bits, shuffle_bytes(high, as<I8>(kPicks)), as<I8>(kBits));
  }

  // For unsigned rows, levels are negated where `signs` is negative.
  [[nodiscard]] KVATTN_INLINE Words words(I8 codes, I8 signs = I8{}) const {
    const I8 levels = L.has_table       ? shuffle_bytes(low_table_, codes)
                      : L.low_bits == 8 ? codes
                                        : wrapping_add(codes, -limit_);
    if constexpr (Dots::kValues == 4) {
      const I8 bytes = Dots::kUnsignedRows ? with_sign(levels, signs) : levels;
      return {Dots::kBiasesLevels ? wrapping_add(bytes, limit_) : bytes};
    } else if constexpr (WideTable) {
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
KVATTN_INLINE void unpack_key_chunk(const Decoder& decoder, const std::byte* const* rows,
                                    int64_t low, int64_t high, float* to) {
  Quad quad;
  unroll<4>([&](int i) KVATTN_LAMBDA { quad[i] = load_quads(opaque(rows) + i, low); });
  transpose(quad);
  std::array<I32, (L.chunk_values() + 31) / 32> high_bits;
  for (size_t i = 0; L.has_high_bit && i < high_bits.size(); ++i) {
    high_bits[i] =
        make_lanes([&](int key) KVATTN_LAMBDA { return read<int32_t>(rows[key] + high + 4 * i); });
  }
  unroll<4 * L.fields()>([&](auto n) KVATTN_LAMBDA {
    constexpr int kWord = n / L.fields();
    constexpr int kField = n % L.fields();
    I8 codes = Decoder::template field<kField>(as<I8>(quad[kWord]));
    if constexpr (L.has_high_bit) {
      constexpr auto element_of = [](int i) { return L.element(4 * kWord + i % 4, kField); };
      constexpr auto byte_of = [](int i) {
        return i % 16 / 4 * 4 + L.element(4 * kWord + i % 4, kField) / 8 % 4;
      };
      codes = Decoder::template with_high_bit<element_of, byte_of>(
          codes, as<I8>(high_bits[element_of(0) / 32]));
    }
    const auto words = decoder.words(codes);
    KVATTN_UNROLL
    for (int i = 0; i < Decoder::kWords; ++i)
      store(to + ((4 * kField + kWord) * Decoder::kWords + i) * kStrip, as<F32>(words[i]));
  });
}

inline void unpack_key_scales(const UnpackJob& job) {
  Quad powers{};
  unpack_scales(job, [&, tile = job.tile](size_t at, const Quad& scales) KVATTN_LAMBDA {
    unroll<4>([&](int i) KVATTN_LAMBDA {
      powers[i] = mul_add(scales[i] * scales[i], scales[i] * scales[i], powers[i]);
    });
    if (at / kTileKeys + 1 < static_cast<size_t>(tile.blocks)) return;
    unroll<4>([&](int i) KVATTN_LAMBDA {
      store(tile.magnitudes + at % kTileKeys + i * kLanes,
            abs(square_root(square_root(std::exchange(powers[i], F32{})))));
    });
  });
}

template <Layout L, class Dots, bool WideTable>
void unpack_keys(const UnpackJob& job) {
  constexpr int kChunkWords = L.chunk_values() / Dots::kValues;
  unpack_key_scales(job);
  const LevelDecoder<L, Dots, WideTable> decoder(job.levels);
  const Tile tile = job.tile;
  const int64_t block_bytes = job.levels.block_bytes;
  const int64_t high = job.levels.high_offset - job.levels.low_offset;
  for (size_t first = 0, count = job.rows.count; first < count; first += kLanes) {
    job.prefetcher.advance(4 * tile.strip_words);
    const std::byte* const* rows = job.rows.tokens + first;

    float* to = tile.words + first / kStrip * kStrip * tile.strip_words + first % kStrip;
    const float* end = to + tile.strip_words * kStrip;
    for (int64_t low = job.rows.head_offset + job.levels.low_offset; to != end;
         low += block_bytes, to += L.chunks() * kChunkWords * kStrip) {
      unroll<L.chunks()>([&](int chunk) KVATTN_LAMBDA {
        unpack_key_chunk<L>(decoder, rows, opaque(low + chunk * 16),
                            low + high + chunk * 2 * L.fields(), to + chunk * kChunkWords * kStrip);
      });
    }
  }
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

// Returns [block][key], a byte with the sign of each scale.
inline const int8_t* unpack_value_scales(const UnpackJob& job) {
  auto* signs = reinterpret_cast<int8_t*>(job.scratch) + 2 * job.tile.blocks * kTileKeys;
  unpack_scales(job, [=, magnitudes = job.tile.magnitudes](ptrdiff_t at,
                                                           const Quad& scales) KVATTN_LAMBDA {
    unroll<4>([&](int i) KVATTN_LAMBDA { store(magnitudes + at + i * kLanes, abs(scales[i])); });
    write(signs + at, pack_bytes<false>({as<I32>(scales[0]), as<I32>(scales[1]), as<I32>(scales[2]),
                                         as<I32>(scales[3])}));
  });
  if (job.tile.shifts != nullptr) split_minima(job);
  return signs;
}

// One chunk of four keys. place(p) is where their words go for position p.
template <Layout L, class Decoder, class Place>
KVATTN_INLINE void unpack_value_chunk(const Decoder& decoder,
                                      const std::array<const std::byte*, 4>& rows, int64_t low,
                                      int64_t high, Place place, I8 signs) {
  constexpr int kVectors = 16 / kLanes;  // that each field fills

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
      constexpr auto byte_of = [](int i) {
        return i % 4 * 4 + value_element<L>(kFirst + i / 4) / 8 % 4;
      };
      codes = Decoder::template with_high_bit<element_of, byte_of>(codes, as<I8>(words));
    }
    const auto words = decoder.words(codes, signs);
    KVATTN_UNROLL
    for (int i = 0; i < Decoder::kWords; ++i) store(place(kFirst) + i * kStrip, as<F32>(words[i]));
  });
}

template <Layout L, class Dots>
void unpack_values(const UnpackJob& job) {
  const int8_t* all_signs = unpack_value_scales(job);
  const LevelDecoder<L, Dots, false> decoder(job.levels);
  const Tile tile = job.tile;
  const CacheRows values = job.rows;
  const int64_t block_bytes = job.levels.block_bytes;
  const int64_t begin = values.head_offset + job.levels.low_offset;
  const int64_t end = begin + tile.blocks * block_bytes;
  const int64_t high = job.levels.high_offset - job.levels.low_offset;
  const ptrdiff_t strip_size = ptrdiff_t{tile.strip_words} * kStrip;

  for (ptrdiff_t first = 0; first < values.count; first += 4) {
    if (first % 16 == 0) job.prefetcher.advance(4 * 16 / kLanes * values.size / Dots::kValues);
    std::array<const std::byte*, 4> rows;
    unroll<4>([&](int i) KVATTN_LAMBDA {
      rows[byte_at<Dots::kValues>(i)] = opaque(values.tokens[first + i]);
    });

    float* words = tile.words + first * (kStrip / Dots::kValues);
    const int8_t* signs = all_signs + first;
    for (int64_t low = begin; low != end; low = opaque(low + block_bytes), signs += kTileKeys) {
      unroll<L.chunks()>([&](int chunk) KVATTN_LAMBDA {
        const auto place = [&](int position) KVATTN_LAMBDA {
          position += chunk * L.chunk_values();
          return words + position / kStrip * strip_size + position % kStrip;
        };
        // Unsigned weights cannot carry the sign of a scale, so the levels do.
        unpack_value_chunk<L>(decoder, rows, low + chunk * 16, low + high + chunk * 2 * L.fields(),
                              place, as<I8>(splat(read<int32_t>(signs))));
      });
      words = opaque(words + L.block_values / kStrip * strip_size);
    }
  }
}

}  // namespace
}  // namespace kvattn::cpu
