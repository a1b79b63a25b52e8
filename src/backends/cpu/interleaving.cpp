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

}  // namespace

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
