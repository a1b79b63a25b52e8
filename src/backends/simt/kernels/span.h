// Which keys a group of threads works on, and which of them its rows see.
#pragma once

#include "backends/simt/kernels/item.h"

namespace kvattn::simt {
namespace {

// The tiles that are this group's in this pass. The rows must have been described.
template <class G>
class Span {
 public:
  KVATTN_DEVICE explicit Span(const AttentionArguments& call) {
    // Windows move forward with the query, so the first and the last row bound the others.
    const int first = G::terms()[0].begin / G::kKeys;
    const int end = (G::terms()[G::kRows - 1].end + G::kKeys - 1) / G::kKeys;
    const int pieces = call.items.splits * call.passes;
    const int each = (end - first + pieces - 1) / pieces;
    const int piece = group_index() / call.items.count * call.passes + call.pass;
    const int begin = least(first + piece * each, end);
    first_key_ = wave_uniform(begin * G::kKeys);
    tiles_ = wave_uniform(least(each, end - begin));
  }

  [[nodiscard]] KVATTN_DEVICE int tiles() const { return tiles_; }
  [[nodiscard]] KVATTN_DEVICE int first_key(int tile) const { return first_key_ + tile * G::kKeys; }

  // Fills G::seen() and G::open(). Done ahead of the main loop, it has the registers to keep many
  // loads in flight.
  KVATTN_DEVICE void survey(const AttentionArguments& call, const Item& item) const {
    const bool masked = call.mask.data != nullptr;
    // The heads of a query mostly share a mask row.
    const int step = masked && call.mask_heads > 1 ? 1 : call.items.group_size;
    for (int unit = thread_index(); unit < tiles_ * G::kKeys / kUnit; unit += G::kThreads) {
      const int first = first_key_ + unit * kUnit;
      Word seen = 0;
      Word open = call.alibi_max_bias > 0 && !masked ? 0 : 0xFF;
      for (int row = 0; row < item.rows - 1 + step; row += kSurveyRows * step) {
        std::array<const RowTerms*, kSurveyRows> terms;
        KVATTN_UNROLL
        for (int i = 0; i < kSurveyRows; ++i)
          terms[i] = G::terms() + least(row + i * step, item.rows - 1);
        std::array<Floats, kSurveyRows> entries{};
        if (masked) entries = load_entries(call, terms, first / kUnit);
        KVATTN_UNROLL
        for (int i = 0; i < kSurveyRows; ++i) {
          const auto below = [&](int key) KVATTN_LAMBDA {
            return (1U << clamped(key - first, 0, kUnit)) - 1;
          };
          Word visible = below(terms[i]->end) & ~below(terms[i]->begin);
          Word plain = visible;
          KVATTN_UNROLL
          for (int key = 0; masked && key < kUnit; ++key) {
            if (entries[i][key] == kHidden) visible &= ~(1U << key);
            if (entries[i][key] != 0) plain &= ~(1U << key);
          }
          seen |= visible;
          open &= plain;
        }
      }
      G::seen()[unit] = static_cast<uint8_t>(seen);
      G::open()[unit] = static_cast<uint8_t>(open);
    }
  }

  // The first from `tile` on that some row sees, or tiles() if there is none.
  [[nodiscard]] KVATTN_DEVICE int seen_tile_from(int tile) const {
    while (tile < tiles_ && in_all_lanes(bits_of(G::seen(), tile) == 0)) ++tile;
    return tile;
  }

  struct KeyPair {
    int first, second;
  };
  // Two of a tile's seen keys from the middle of them all, at least 8 apart if there are such.
  static KVATTN_DEVICE KeyPair central_keys(int tile) {
    if (in_all_lanes(bits_of(G::seen(), tile) == static_cast<Bits>(-1)))
      return {G::kKeys / 2 - 4, G::kKeys / 2 + 4};
    const auto seek = [&](int key, int step) KVATTN_LAMBDA {
      KVATTN_ROLLED
      while (!is_seen(tile, key)) key += step;
      return key;
    };
    const int low = seek(0, 1);
    const int high = seek(G::kKeys - 1, -1);
    const int first = greatest((low + high + 1) / 2 - 4, low);
    return {seek(first, -1), seek(least(first + 8, high), 1)};
  }

  static KVATTN_DEVICE bool is_open(int tile) {
    return in_all_lanes(bits_of(G::open(), tile) == static_cast<Bits>(-1));
  }
  static KVATTN_DEVICE bool is_seen(int tile, int key) {
    return (G::seen()[tile * (G::kKeys / 8) + key / 8] >> key % 8 & 1) != 0;
  }

 private:
  static constexpr int kSurveyRows = G::kRows == kBlock ? 1 : 6;

  static KVATTN_DEVICE std::array<Floats, kSurveyRows> load_entries(
      const AttentionArguments& call, const std::array<const RowTerms*, kSurveyRows>& terms,
      int unit) {
    std::array<Floats, kSurveyRows> entries;
    with_float_format(call.mask.format, [&]<int Id>(Constant<Id>) KVATTN_LAMBDA {
      std::array<Raw, kSurveyRows> raws;
      KVATTN_UNROLL
      for (int i = 0; i < kSurveyRows; ++i) {
        raws[i] = FloatUnits<Id>::fetch(call.mask.data + terms[i]->mask_offset, unit,
                                        call.sequences.keys);
      }
      KVATTN_UNROLL
      for (int i = 0; i < kSurveyRows; ++i) entries[i] = FloatUnits<Id>::to_floats(raws[i]);
    });
    return entries;
  }

  using Bits =
      std::conditional_t<G::kKeys == 16, Half, std::conditional_t<G::kKeys == 32, Word, uint64_t>>;
  static_assert(8 * sizeof(Bits) == G::kKeys);

  static KVATTN_DEVICE Bits bits_of(const uint8_t* bits, int tile) {
    return load<Bits>(bits + tile * sizeof(Bits));
  }
  static KVATTN_DEVICE bool in_all_lanes(bool holds) { return wave_uniform(holds ? 1 : 0) != 0; }

  int first_key_, tiles_;
};

}  // namespace
}  // namespace kvattn::simt
