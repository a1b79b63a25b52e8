// Takes a tile of K or V from the cache to registers, and from there to threadgroup memory, where
// the two take turns in one place. Keys that no row sees are never read, and come out as zeros.
//
// A tile holds f16 or f32. In f16, a block format's K has a reference key taken off first.

namespace msl {

// A thread's units of a tile. Threads run along a key's units, so reads are contiguous.
struct Fetched {
  Raw slots[kMostSlots];
};

// Smaller heads are padded with zeros.
METAL_FUNC int row_units() { return kDimWaves * greatest<int>(kKeyBlocks, kValueBlocks); }

// In elements. 16 spare bytes put neighbouring rows in different banks.
template <typename T>
METAL_FUNC int tile_stride() {
  return row_units() * kUnit + 16 / int(sizeof(T));
}

struct Slot {
  int key, unit;
  bool exists;
};

METAL_FUNC Slot slot_at(const thread Group& group, Tile tile, int number) {
  const int threads = group_threads();
  const int count = tile.keys * row_units();
  const uint index = number * threads + group.member;
  // The first two tests need only constants, and mostly settle it.
  return {int(index / row_units()), int(index % row_units()),
          number * threads < count && (count % threads == 0 || int(index) < count)};
}

// One head of K or V in one sequence. Kernels know no other way to a key.
METAL_FUNC const device uchar* locate(constant Attention& call, constant Cache& cache, Item item,
                                      uint key) {
  constant Sequences& sequences = call.sequences;
  RowIndex at = {item.batch, item.group / cache.groups_per_head, key};
  if (sequences.block_table.data != nullptr) {
    const uint tokens = sequences.page_tokens;
    at.batch = load_index(sequences.block_table, at.batch * sequences.table_width + key / tokens);
    at.token = key % tokens;
  }
  return row_of(cache.rows, at);
}

METAL_FUNC void fetch_tile(constant Attention& call, const thread Group& group,
                           constant Cache& cache, Format format, int size, Tile tile,
                           thread Fetched& fetched) {
  KVATTN_UNROLL
  for (int i = 0; i < kMostSlots; ++i) {
    const Slot slot = slot_at(group, tile, i);
    fetched.slots[i] = Raw{};
    if (!slot.exists || slot.unit * kUnit >= size || (tile.seen >> slot.key & 1) == 0) continue;
    const device uchar* row =
        locate(call, cache, group.item, group.first_key + tile.first + slot.key);
    fetched.slots[i] = format.encoding == kMinifloat ? fetch_minifloats(row, slot.unit, size)
                       : is_float(format)
                           ? fetch_floats(format.id, row, slot.unit, size, cache.alignment == 16)
                           : fetch_codes(format, row, slot.unit);
  }
}

template <typename T>
METAL_FUNC void put_unit(const thread Group& group, Slot slot, Floats unit) {
  threadgroup T* to =
      shared_at<T>(group, kTileAt) + slot.key * tile_stride<T>() + slot.unit * kUnit;
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; i += 4) {
    *reinterpret_cast<threadgroup vec<T, 4>*>(to + i) = vec<T, 4>{
        T(unit.values[i]), T(unit.values[i + 1]), T(unit.values[i + 2]), T(unit.values[i + 3])};
  }
}

// Adding -0 changes nothing, so the compiler drops it; it may not drop adding 0.
METAL_FUNC Floats no_offsets() {
  return {{-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F}};
}

METAL_FUNC Floats minus_reference(const thread Group& group, int unit) {
  Floats offsets;
  KVATTN_UNROLL
  for (int i = 0; i < kUnit; i += 4) {
    const half4 four = shared_at<half4>(group, kReferenceAt)[unit * 2 + i / 4];
    KVATTN_UNROLL
    for (int j = 0; j < 4; ++j) offsets.values[i + j] = -float(four[j]);
  }
  return offsets;
}

// Each of these returns whether the thread's units fit f16.
template <typename T>
METAL_FUNC bool put_keys(const thread Group& group, Tile tile, const thread Fetched& fetched,
                         bool subtracts_reference) {
  bool fits = true;
  KVATTN_UNROLL
  for (int i = 0; i < kMostSlots; ++i) {
    const Slot slot = slot_at(group, tile, i);
    if (!slot.exists) continue;
    fits = fits && fits_halves(key_format(), fetched.slots[i]);
    put_unit<T>(group, slot,
                unpack(key_format(), fetched.slots[i], slot.unit, notes_of(group).key_levels,
                       subtracts_reference ? minus_reference(group, slot.unit) : no_offsets()));
  }
  return fits;
}

// 0 * NaN would reach rows that do not see a key. So in f32 this zeroes what is not finite, and
// notes the key. In f16 it leaves that to show in the sums.
template <typename T>
METAL_FUNC bool put_values(const thread Group& group, Tile tile, const thread Fetched& fetched) {
  threadgroup Notes& notes = notes_of(group);
  bool fits = true;
  KVATTN_UNROLL
  for (int i = 0; i < kMostSlots; ++i) {
    const Slot slot = slot_at(group, tile, i);
    if (!slot.exists) continue;
    fits = fits && fits_halves(value_format(), fetched.slots[i]);
    Floats unit =
        unpack(value_format(), fetched.slots[i], slot.unit, notes.value_levels, no_offsets());
    if (sizeof(T) == 4) {
      float poison = 0;
      KVATTN_UNROLL
      for (int j = 0; j < kUnit; ++j) poison = fma(unit.values[j], 0.0F, poison);
      if (isnan(poison)) {
        unit = Floats{};
        atomic_fetch_or_explicit(&notes.faulty_keys, 1U << slot.key, memory_order_relaxed);
      }
    }
    put_unit<T>(group, slot, unit);
  }
  return fits;
}

}  // namespace msl
