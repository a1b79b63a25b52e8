// Fetches the bytes of a unit: kUnit neighbouring values of a row. There are only four ways, which
// keeps the code small.
#pragma once

#include "backends/simt/kernels/basics.h"

namespace kvattn::simt {
namespace {

// A unit as it was fetched. All zeros decodes to zeros in every format.
using Raw = std::array<Word, kUnit>;

template <int ValueBytes>
struct FloatBytes {
  static constexpr int kWords = ValueBytes * kUnit / 4;

  // Zeros beyond the row's `size`.
  static KVATTN_DEVICE Raw fetch(const std::byte* row, int unit, int size) {
    const std::byte* from = row + size_t{4} * kWords * static_cast<unsigned>(unit);
    const int count = size - kUnit * unit;
    Raw raw{};
    if (count >= kUnit && (!kLoadsNeedAlignment || misalignment(from, 16) == 0)) {
      KVATTN_UNROLL
      for (int first = 0; first < kWords; first += 4) {
        const Words<4> words = kLoadsNeedAlignment ? load<Words<4>>(from + 4 * first)
                                                   : load_words<4>(from + 4 * first);
        KVATTN_UNROLL
        for (int i = 0; i < 4; ++i) raw[first + i] = words[i];
      }
      return raw;
    }
    // Registers cannot be indexed, so each piece is shifted in from below.
    KVATTN_ROLLED
    for (int piece = least(count, kUnit) * kWords / 4 - 1; piece >= 0; --piece) {
      KVATTN_UNROLL
      for (int i = kWords - 1; i > 0; --i) raw[i] = raw[i] << 16 | raw[i - 1] >> 16;
      raw[0] = raw[0] << 16 | load<Half>(from + 2 * piece);
    }
    return raw;
  }

  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    return fetch(row, unit, cache.size);
  }
};

struct MinifloatBytes {
  static constexpr int kWords = kUnit / 4;

  // Zeros beyond the row's end.
  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    const std::byte* from = row + kUnit * static_cast<size_t>(static_cast<unsigned>(unit));
    const int count = cache.size - kUnit * unit;
    Words<kWords> words{};
    if (count >= kUnit) {
      words = load_words<kWords>(from);
    } else {
      KVATTN_ROLLED
      for (int byte = count - 1; byte >= 0; --byte)
        words = {{words[0] << 8 | load<uint8_t>(from + byte), words[1] << 8 | words[0] >> 24}};
    }
    return {words[0], words[1]};
  }
};

struct BlockBytes {
  static constexpr int kWords = 4;
  enum Slot { kLow = 0, kHeader = 2, kHigh };  // the header is the scale, then any minimum

  static KVATTN_DEVICE Raw fetch(const Cache& cache, const std::byte* row, int unit) {
    const BlockShape& shape = cache.block;
    // Unsigned offsets, which take the fewest instructions to add to an address.
    const unsigned block = (unit >> shape.unit_bits) * shape.bytes;
    const unsigned within = unit & ((1 << shape.unit_bits) - 1);
    const Words<2> low =
        load_words<2>(row + (block + shape.low + (within * shape.low_step & shape.low_mask)));
    return {low[0], low[1], load_words<1>(row + block)[0],
            load<uint8_t>(row + (block + shape.high + within))};
  }
};

// Calls use(bytes) with the way to fetch a format.
template <class Use>
KVATTN_DEVICE void with_bytes_of(const BlockShape& block, Use use) {
  if (block.bytes > 4) {
    use(BlockBytes{});
  } else if (block.bytes == 4) {
    use(FloatBytes<4>{});
  } else if (block.bytes == 2) {
    use(FloatBytes<2>{});
  } else {
    use(MinifloatBytes{});
  }
}

}  // namespace
}  // namespace kvattn::simt
