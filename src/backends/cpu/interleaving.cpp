#include "backends/cpu/interleaving.h"

#include "core/problem.h"

namespace kvattn::cpu {
namespace {

constexpr uint16_t kSignBit = 0x8000;

// One head of a block of keys, with a code to a byte.
template <int Bits>
class BlockCodes {
 public:
  BlockCodes(const View& rows, bool is_keys) : rows_(rows), is_keys_(is_keys) {}

  void interleave(RowIndex first, std::byte* block) {
    for (int key = 0; key < kBlockKeys; ++key, ++first.token) {
      const std::byte* row = rows_.row(first);
      for (int64_t unit = 0; unit < rows_.size / 8; ++unit) {
        uint64_t all = 0;
        std::memcpy(&all, row + 2 + unit * Bits, Bits);
        write(&codes_[key][8 * unit], spread(all));
      }
      const bool is_marked = is_keys_ && has_large_levels(key);
      write<uint16_t>(block + 2 * key, read<uint16_t>(row) | (is_marked ? kSignBit : 0));
    }
    for (int chunk = 0; chunk < rows_.size / kChunkSize; ++chunk) {
      for_each_code(chunk, [](uint8_t code, uint8_t& in_field) { in_field = code; });
      planes_ = {};
      for_each_part([](FieldPart part, int first_bit, uint8_t in_field, uint8_t& in_plane) {
        in_plane |= (in_field >> first_bit & ((1 << part.bits) - 1)) << part.shift;
      });
      write(block + kScaleBytes + chunk * sizeof planes_, planes_);
    }
  }

  void deinterleave(const std::byte* block, RowIndex first) {
    for (int chunk = 0; chunk < rows_.size / kChunkSize; ++chunk) {
      planes_ = read<decltype(planes_)>(block + kScaleBytes + chunk * sizeof planes_);
      fields_ = {};
      for_each_part([](FieldPart part, int first_bit, uint8_t& in_field, uint8_t in_plane) {
        in_field |= (in_plane >> part.shift & ((1 << part.bits) - 1)) << first_bit;
      });
      for_each_code(chunk, [](uint8_t& code, uint8_t in_field) { code = in_field; });
    }
    for (int key = 0; key < kBlockKeys; ++key, ++first.token) {
      std::byte* row = rows_.row(first);
      write<uint16_t>(row, read<uint16_t>(block + 2 * key) & ~kSignBit);
      for (int64_t unit = 0; unit < rows_.size / 8; ++unit) {
        const uint64_t all = gather(read<uint64_t>(&codes_[key][8 * unit]));
        std::memcpy(row + 2 + unit * Bits, &all, Bits);
      }
    }
  }

 private:
  static constexpr int kTop = (1 << Bits) - 1;
  // Of eight codes: the first four, the first two of each four, and the first of each two.
  static constexpr uint64_t kFours = (uint64_t{1} << 4 * Bits) - 1;
  static constexpr uint64_t kTwos = ((uint64_t{1} << 2 * Bits) - 1) * 0x100000001;
  static constexpr uint64_t kOnes = uint64_t{kTop} * 0x1000100010001;

  static uint64_t spread(uint64_t codes) {
    codes = (codes & kFours) | (codes >> 4 * Bits & kFours) << 32;
    codes = (codes & kTwos) | (codes >> 2 * Bits & kTwos) << 16;
    return (codes & kOnes) | (codes >> Bits & kOnes) << 8;
  }
  static uint64_t gather(uint64_t codes) {
    codes = (codes & kOnes) | (codes >> 8 & kOnes) << Bits;
    codes = (codes & kTwos) | (codes >> 16 & kTwos) << 2 * Bits;
    return (codes & kFours) | (codes >> 32 & kFours) << 4 * Bits;
  }

  [[nodiscard]] bool has_large_levels(int key) const {
    int squares = 0;
    for (int64_t i = 0; i < rows_.size; ++i) {
      const auto level = static_cast<int16_t>(2 * codes_[key][i] - kTop);
      squares += level * level;
    }
    constexpr float kLimit = kUnusualLevels * usual_level(Bits) * kTop;
    return static_cast<float>(squares) > kLimit * kLimit * static_cast<float>(rows_.size);
  }

  template <class Visit>
  void for_each_code(int chunk, Visit visit) {
    const int first = chunk * kChunkSize;
    for (int field = 0; field < kFields; ++field) {
      for (int lane = 0; is_keys_ && lane < 16; ++lane) {
        for (int i = 0; i < 4; ++i)
          visit(codes_[field % 2 * 16 + lane][first + field / 2 * 4 + i],
                fields_[field][4 * lane + i]);
      }
      for (int lane = 0; !is_keys_ && lane < 16; ++lane) {
        for (int i = 0; i < 4; ++i)
          visit(codes_[4 * field + i][first + lane], fields_[field][4 * lane + i]);
      }
    }
  }

  template <class Visit>
  void for_each_part(Visit visit) {
#pragma GCC unroll 8
    for (int field = 0; field < kFields; ++field) {
      const auto [low, high] = parts_of(Bits, field);
      for (int i = 0; i < kPlaneBytes; ++i) visit(low, 0, fields_[field][i], planes_[low.plane][i]);
      for (int i = 0; high.bits != 0 && i < kPlaneBytes; ++i)
        visit(high, low.bits, fields_[field][i], planes_[Bits - 1][i]);
    }
  }

  const View& rows_;
  bool is_keys_;
  std::array<std::array<uint8_t, kMaxHeadSize>, kBlockKeys> codes_;
  std::array<std::array<uint8_t, kPlaneBytes>, kFields> fields_;
  std::array<std::array<uint8_t, kPlaneBytes>, Bits> planes_;
};

// Calls visit(codes, the block's first row, its offset in the interleaved page).
template <int Bits = 2, class Visit>
void for_each_block(const View& rows, bool is_keys, Visit visit) {
  if constexpr (Bits < 5) {
    if (rows.format->low.bits != Bits) return for_each_block<Bits + 1>(rows, is_keys, visit);
  }
  BlockCodes<Bits> codes(rows, is_keys);
  for (int64_t token = 0; token < kPageTokens; token += kBlockKeys) {
    for (int64_t head = 0; head < rows.heads; ++head) {
      visit(codes, RowIndex{0, head, token},
            (token * rows.heads + head * kBlockKeys) * rows.row_bytes());
    }
  }
}

// Four words of a plane, or four of a row's codes or values.
using Words [[gnu::vector_size(16)]] = int32_t;
using Floats [[gnu::vector_size(16)]] = float;

// Reads one of a block's rows, four values at a time.
template <int Bits>
class RowReader {
 public:
  RowReader(const std::byte* block, int key)
      : chunks_(block + kScaleBytes),
        key_(key),
        scale_(from_f16(read<uint16_t>(block + 2 * key) & ~kSignBit)) {}

  // A word of a field has four dimensions.
  void decode_key(std::span<float> values) const {
    const std::byte* lane = chunks_ + 4 * (key_ % 16);
    for (int quad = 0; quad < 4; ++quad) {
      const Field field = parts_of(Bits, 2 * quad + key_ / 16);
      for (size_t chunk = 0; chunk < values.size() / kChunkSize; ++chunk) {
        const auto word = codes<int32_t>(lane + chunk * kChunkBytes, field, 0, 0x01010101);
        store(Words{word & 0xFF, word >> 8 & 0xFF, word >> 16 & 0xFF, word >> 24},
              &values[chunk * kChunkSize + 4 * quad]);
      }
    }
  }

  // A word of a field has four keys.
  void decode_value(std::span<float> values) const {
    const Field field = parts_of(Bits, key_ / 4);
    for (size_t i = 0; i < values.size(); i += 4) {
      const std::byte* lanes = chunks_ + i / kChunkSize * kChunkBytes + 4 * (i % kChunkSize);
      store(codes<Words>(lanes, field, key_ % 4 * 8, 1), &values[i]);
    }
  }

 private:
  using Field = std::array<FieldPart, 2>;
  static constexpr int kChunkBytes = Bits * kPlaneBytes;

  // From bit `first` of a field's words on, in the bytes whose lowest bit `bytes` has set.
  template <class Word>
  static Word codes(const std::byte* at, const Field& field, int first, int32_t bytes) {
    const auto bits_of = [&](FieldPart part) {
      return read<Word>(at + part.plane * kPlaneBytes) >> (first + part.shift) &
             ((1 << part.bits) - 1) * bytes;
    };
    const Word low = bits_of(field[0]);
    return field[1].bits == 0 ? low : low | bits_of(field[1]) << field[0].bits;
  }

  void store(Words four, float* values) const {
    write(values, __builtin_convertvector(four + four - ((1 << Bits) - 1), Floats) * scale_);
  }

  const std::byte* chunks_;
  int key_;
  float scale_;
};

template <int Bits = 2>
void decode_in_block(int bits, const std::byte* block, bool is_keys, int key,
                     std::span<float> values) {
  if constexpr (Bits < 5) {
    if (bits != Bits) return decode_in_block<Bits + 1>(bits, block, is_keys, key, values);
  }
  const RowReader<Bits> row(block, key);
  return is_keys ? row.decode_key(values) : row.decode_value(values);
}

}  // namespace

void decode_interleaved(const Format& format, const std::byte* block, bool is_keys, int64_t key,
                        std::span<float> values) {
  decode_in_block(format.low.bits, block, is_keys, static_cast<int>(key), values);
}

void interleave(const View& rows, bool is_keys, std::byte* interleaved) {
  for_each_block(rows, is_keys, [&](auto& codes, RowIndex first, int64_t offset) {
    codes.interleave(first, interleaved + offset);
  });
}

void deinterleave(const std::byte* interleaved, bool is_keys, const View& rows) {
  for_each_block(rows, is_keys, [&](auto& codes, RowIndex first, int64_t offset) {
    codes.deinterleave(interleaved + offset, first);
  });
}

}  // namespace kvattn::cpu
