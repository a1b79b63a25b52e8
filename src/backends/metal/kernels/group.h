// A threadgroup's share of attention: its rows, its keys, and which of those the rows see.
//
// A wave is a SIMD-group. It has one block of rows, and kKeyBlocks and kValueBlocks blocks of the
// head's dimensions. Each lane holds two neighbouring values of one row in every matrix:
//
//   row 0    0  0  1  1  8  8  9  9
//   row 1    2  2  3  3 10 10 11 11      rows 2 and 3 go on in this way,
//   row 4   16 16 17 17 24 24 25 25      as do rows 5 to 7
//
// The language leaves that open, so it rests on the known-answer check.

namespace msl {

constant constexpr int kBlock = 8;  // the side of a matrix
constant constexpr int kSpan = 8192;
constant constexpr int kPageTokens = 128;

// Function constants cannot size an array. So arrays have these sizes, loops over them are
// unrolled in full, and a pipeline drops the turns that it does not need.
constant constexpr int kMostDimBlocks = 16;
constant constexpr int kMostTileBlocks = 4;
constant constexpr int kMostSlots = 4;

// What a row needs only now and then, and so keeps in threadgroup memory.
struct RowTerms {
  long mask_offset;
  int begin, end;  // of its window
  // For ALiBi: the key that is nearest to the query's position, and how far that is.
  int nearest;
  float beyond, slope;
  float offset;
  float carried_peak, carried_total;  // from earlier passes
};

// The start of threadgroup memory. Constants give the places of its other parts.
struct Notes {
  // A bit for each of the group's keys: whether any row sees it, and whether all do, unbiased.
  uint seen[kSpan / 32], open[kSpan / 32];
  float key_levels[16], value_levels[16];
  atomic_uint faulty_keys;  // of this tile, whose V is not finite
  atomic_uint needs_floats;
};

struct Group {
  threadgroup uchar* memory;
  int index;  // in the launch
  Item item;
  int first_key, keys;
  // The thread's place.
  int member, lane, row_wave, dim_wave;
  int row, column;
};

METAL_FUNC int group_threads() { return kRowWaves * kDimWaves * kLanes; }
METAL_FUNC int group_rows() { return kRowWaves * kBlock; }
// A wave without rows only helps to decode.
METAL_FUNC bool has_rows(const thread Group& group) {
  return group.row_wave * kBlock < group.item.rows;
}

template <typename T>
METAL_FUNC threadgroup T* shared_at(const thread Group& group, int offset) {
  return reinterpret_cast<threadgroup T*>(group.memory + offset);
}
METAL_FUNC threadgroup Notes& notes_of(const thread Group& group) {
  return *shared_at<Notes>(group, 0);
}
METAL_FUNC threadgroup RowTerms& terms_of(const thread Group& group, int row) {
  return shared_at<RowTerms>(group, kTermsAt)[row];
}

METAL_FUNC float sum_along_row(float value) {
  value += simd_shuffle_xor(value, ushort(1));
  return value + simd_shuffle_xor(value, ushort(8));
}
METAL_FUNC float peak_along_row(float value) {
  value = fmax(value, simd_shuffle_xor(value, ushort(1)));
  return fmax(value, simd_shuffle_xor(value, ushort(8)));
}

METAL_FUNC float alibi_slope(float max_bias, int head, int heads) {
  // NOLINTNEXTLINE(clang-analyzer-core.BitwiseShift): there is at least one head
  const int power = 1 << (31 - clz(uint(heads)));
  const int half_steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
  return exp2(-max_bias * (float(half_steps) / float(2 * power)));
}

METAL_FUNC long entry_or(constant Indices& indices, int batch, long otherwise) {
  return indices.data != nullptr ? load_index(indices, batch) : otherwise;
}

METAL_FUNC void describe_row(constant Attention& call, const thread Group& group, int row) {
  constant Sequences& sequences = call.sequences;
  const int batch = group.item.batch;
  const RowIndex at = row_in(call.items, group.item, row);
  const long keys = entry_or(sequences.key_lengths, batch, sequences.keys);
  const Tokens tokens = tokens_of(call.items, batch);
  const long query = at.token - tokens.first;
  const long position = query + entry_or(sequences.query_positions, batch, keys - tokens.count) -
                        entry_or(sequences.key_positions, batch, 0);
  threadgroup RowTerms& terms = terms_of(group, row);
  const long first = entry_or(sequences.key_begins, batch, 0);
  terms.begin = int(clamped<long>(position - call.window_left, first, keys));
  terms.end = int(clamped<long>(position + call.window_right + 1, first, keys));
  if (kMaskFormat != 0) {
    terms.mask_offset = offset_of(
        call.mask, RowIndex{batch % call.mask_batches, int(at.head) % call.mask_heads, query});
    terms.mask_offset += entry_or(sequences.mask_starts, batch, 0);
  }
  if (kHasAlibi != 0) {
    terms.nearest = int(clamped<long>(position, first, keys));
    terms.beyond = fabs(float(position - terms.nearest));
    terms.slope =
        alibi_slope(call.alibi_max_bias, int(at.head), call.items.groups * call.items.group_size);
  }
  terms.offset = call.logit_offsets.data != nullptr ? load_scalar(call.logit_offsets, at) : 0;
  Weight carried = {kHidden, 0};
  if (call.pass > 0 && row < group.item.rows)
    carried = weight_in(slot_row(call.items, group.index, row, kValueSize));
  terms.carried_peak = carried.peak;
  terms.carried_total = carried.total;
}

// The tiles that the rows' windows touch are shared out evenly among splits and passes.
METAL_FUNC void choose_keys(constant Attention& call, thread Group& group) {
  const int tile = kHalfKeys != 0 ? kHalfKeys : kFloatKeys;
  // Windows move forward with the query, so the first and the last row bound the others.
  const int first = terms_of(group, 0).begin / tile;
  const int end = (terms_of(group, group_rows() - 1).end + tile - 1) / tile;
  const int pieces = call.items.splits * call.passes;
  const int each = (end - first + pieces - 1) / pieces;
  const int piece = group.index / call.items.count * call.passes + call.pass;
  const int begin = least(first + piece * each, end);
  group.first_key = begin * tile;
  group.keys = least(each, end - begin) * tile;
}

METAL_FUNC uint bits_below(int count) { return (1U << clamped(count, 0, 8)) - 1; }

// Fills the notes' bits, a byte at a time.
METAL_FUNC void survey(constant Attention& call, const thread Group& group) {
  const int rows = group.item.rows;
  // The heads of a query mostly share a mask row.
  const int stride = kMaskFormat != 0 && call.mask_heads > 1 ? 1 : int(call.items.group_size);
  for (int unit = group.member; unit < group.keys / kUnit; unit += group_threads()) {
    const int first = group.first_key + unit * kUnit;
    uint seen = 0;
    uint open = kHasAlibi != 0 && kMaskFormat == 0 ? 0 : 0xFF;
    for (int row = 0; row < rows - 1 + stride; row += stride) {
      const threadgroup RowTerms& terms = terms_of(group, least(row, rows - 1));
      uint visible = bits_below(terms.end - first) & ~bits_below(terms.begin - first);
      open &= visible;
      if (kMaskFormat != 0 && visible != 0) {
        const Raw raw = fetch_floats(kMaskFormat, call.mask.data + terms.mask_offset, first / kUnit,
                                     call.sequences.keys, false);
        KVATTN_UNROLL
        for (int i = 0; i < kUnit; ++i) {
          const float entry = float_in(kMaskFormat, raw, i);
          if (entry == kHidden) visible &= ~(1U << i);
          if (entry != 0) open &= ~(1U << i);
        }
      }
      seen |= visible;
    }
    reinterpret_cast<threadgroup uchar*>(notes_of(group).seen)[unit] = uchar(seen);
    reinterpret_cast<threadgroup uchar*>(notes_of(group).open)[unit] = uchar(open);
  }
}

// Ends with a barrier.
METAL_FUNC Group form_group(constant Attention& call, threadgroup uchar* memory, int index,
                            Item item, int wave, int lane) {
  Group group = {};
  group.memory = memory;
  group.index = index;
  group.item = item;
  group.member = wave * kLanes + lane;
  group.lane = lane;
  group.row_wave = wave / kDimWaves;
  group.dim_wave = wave % kDimWaves;
  group.row = group.row_wave * kBlock + (lane >> 2 & 4) + (lane >> 1 & 3);
  group.column = (lane >> 1 & 4) + (lane & 1) * 2;

  threadgroup Notes& notes = notes_of(group);
  if (group.member < group_rows()) describe_row(call, group, group.member);
  if (group.member < 16) {
    notes.key_levels[group.member] = call.key_levels[group.member];
    notes.value_levels[group.member] = call.value_levels[group.member];
  }
  if (group.member == 0) atomic_store_explicit(&notes.needs_floats, 0U, memory_order_relaxed);
  // The reference key and Q's peaks start at zero.
  for (int at = kReferenceAt + 4 * group.member; at < kExchangeAt; at += 4 * group_threads())
    *shared_at<uint>(group, at) = 0;
  barrier();
  choose_keys(call, group);
  survey(call, group);
  barrier();
  return group;
}

// The keys from `first` on, counted from the group's first.
struct Tile {
  int first, keys;
  uint seen;
  bool is_open;
};

// The first from `first` on that some row sees. If there is none, it has no seen keys.
METAL_FUNC Tile find_tile(const thread Group& group, int first, int keys) {
  const threadgroup Notes& notes = notes_of(group);
  const uint whole = ~0U >> (32 - keys);
  for (; first < group.keys; first += keys) {
    const uint seen = notes.seen[first >> 5] >> (first & 31) & whole;
    if (seen != 0)
      return {first, keys, seen, (notes.open[first >> 5] >> (first & 31) & whole) == whole};
  }
  return {first, keys, 0, false};
}

}  // namespace msl
