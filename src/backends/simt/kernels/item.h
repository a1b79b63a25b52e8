// Which rows and keys a group of threads works on, and which of those keys its rows see.
#pragma once

#include "backends/simt/kernels/geometry.h"
#include "backends/simt/kernels/units.h"

namespace kvattn::simt {
namespace {

// A sequence's tokens of Q.
struct Tokens {
  int first, count;

  KVATTN_DEVICE Tokens(const Items& items, int batch) : first(0), count(items.queries) {
    if (items.query_starts.data == nullptr) return;
    first = wave_uniform(static_cast<int>(load_index(items.query_starts, batch)));
    count = wave_uniform(static_cast<int>(load_index(items.query_starts, batch + 1))) - first;
  }
};

struct Item {
  int batch, group;
  int first_row, rows;  // of the group's, where heads run fastest; a short sequence may have none

  // Late queries see the most keys, so they go first.
  KVATTN_DEVICE Item(const Items& items, int in_launch) {
    const int64_t index = items.first + in_launch;
    const int64_t sequence = index / items.groups;
    const auto later = static_cast<int>(sequence / items.batches);
    group = static_cast<int>(index - sequence * items.groups);
    batch = static_cast<int>(sequence - int64_t{later} * items.batches);
    const Tokens tokens(items, batch);
    const bool is_served = tokens.count >= items.fewest_queries && tokens.count <= items.queries;
    const int before = (items.items_per_group - 1 - later) * items.item_rows;
    first_row = tokens.first * items.group_size + before;
    rows = is_served ? least(items.item_rows, tokens.count * items.group_size - before) : 0;
  }

  // Spare rows repeat the last one.
  [[nodiscard]] KVATTN_DEVICE RowIndex at(const Items& items, int row) const {
    const int index = first_row + least(row, rows - 1);
    return {batch, group * items.group_size + index % items.group_size, index / items.group_size};
  }
};

// `slot` is split * items.count + the item's number in the launch.
KVATTN_DEVICE float* slot_row(const Items& items, int slot, int row, int size) {
  return items.slots + (int64_t{slot} * items.item_rows + row) * (kSlotHeader + size);
}

KVATTN_DEVICE float alibi_slope(float max_bias, int head, int heads) {
  const int power = 1 << exponent_of(std::bit_cast<Word>(static_cast<float>(heads)));
  const int half_steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
  return exp2(-max_bias * (static_cast<float>(half_steps) / static_cast<float>(2 * power)));
}

KVATTN_DEVICE RowTerms describe_row(const AttentionArguments& call, const Item& item, int row) {
  const Sequences& sequences = call.sequences;
  const RowIndex at = item.at(call.items, row);
  const auto entry = [&](const Indices& indices, int64_t otherwise) KVATTN_LAMBDA {
    return indices.data != nullptr ? load_index(indices, item.batch) : otherwise;
  };
  const int64_t length = entry(sequences.key_lengths, sequences.keys);
  const Tokens tokens(call.items, item.batch);
  const int64_t query = at.token - tokens.first;
  const int64_t position = query + entry(sequences.query_positions, length - tokens.count) -
                           entry(sequences.key_positions, 0);
  const auto within = [&](int64_t key) KVATTN_LAMBDA {
    return static_cast<int>(clamped<int64_t>(key, 0, length));
  };
  RowTerms terms{.begin = within(position - call.window_left),
                 .end = within(position + call.window_right + 1),
                 .nearest = within(position),
                 .beyond = magnitude(static_cast<float>(position - within(position))),
                 .slope = 1,
                 .carried = {kHidden, 0}};
  const auto head = static_cast<int>(at.head);
  if (call.mask.data != nullptr) {
    terms.mask_offset =
        call.mask.offset(item.batch % call.mask_batches, head % call.mask_heads, query);
  }
  if (call.alibi_max_bias > 0)
    terms.slope = alibi_slope(call.alibi_max_bias, head, call.items.groups * call.items.group_size);
  if (call.logit_offsets.data != nullptr)
    terms.offset = load_scalar(call.logit_offsets, at.batch, at.head, at.token);
  if (call.pass > 0 && row < item.rows) {
    const float* slot = slot_row(call.items, group_index(), row, call.v.size);
    terms.carried = {load<float>(slot), load<float>(slot + 1)};
  }
  return terms;
}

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

  // Seen tiles are taken in a ring. It starts, if it can, at one with the two keys that a sound
  // reference needs. Both of these give tiles() if no tile is left.
  KVATTN_DEVICE int start() {
    start_ = tiles_;
    for (int tile = 0; tile < tiles_; ++tile) {
      const Bits seen = bits_of(G::seen(), tile);
      if (in_all_lanes((seen & (seen - 1)) != 0)) return start_ = tile;
      if (in_all_lanes(seen != 0)) start_ = tile;
    }
    return start_;
  }
  [[nodiscard]] KVATTN_DEVICE int after(int tile) const {
    do {
      tile = tile + 1 < tiles_ ? tile + 1 : 0;
    } while (in_all_lanes(bits_of(G::seen(), tile) == 0));
    return tile == start_ ? tiles_ : tile;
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

  int first_key_, tiles_, start_ = 0;
};

}  // namespace
}  // namespace kvattn::simt
