// Flash attention for one item, over one span of keys. Prefill and decode are this same kernel
// under different constants.
//
// While one tile is multiplied, the next one's bytes are on their way. Bars are barriers:
//
//   put K | fetch V, Q.K | put V, fetch K, softmax | P.V |
//
// Tiles are f16 where the host allows it. If a value turns out not to fit, or the sums are not
// finite, the group starts again with tiles of f32.

namespace msl {

// The wave's part of Q times the mean of a page, which was taken off its keys.
METAL_FUNC float times_mean(constant Attention& call, const thread Group& group, int page,
                            thread Rows& queries) {
  constant Sequences& sequences = call.sequences;
  RowIndex at = {group.item.batch, group.item.group / call.k.groups_per_head, page};
  if (sequences.block_table.data != nullptr)
    at.batch = load_index(sequences.block_table, at.batch * sequences.table_width + page);
  const device uchar* mean = row_of(call.key_means, at);
  float product = 0;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    const int dim = dim_of(group, kKeyBlocks, i / 2) + i % 2;
    if (i / 2 >= kKeyBlocks || dim >= kKeySize) continue;
    product = fma(queries.blocks[i / 2].thread_elements()[i % 2],
                  from_half_bits(load<ushort>(mean + 2L * dim)), product);
  }
  return sum_along_row(product);
}

// Returns whether all that the thread decoded fits f16.
template <typename T>
METAL_FUNC bool sweep(constant Attention& call, const thread Group& group, int tile_keys,
                      thread Rows& queries, thread Rows& sums, thread Weight& weight) {
  threadgroup Notes& notes = notes_of(group);
  const bool in_floats = sizeof(T) == 4;
  const bool uses_reference = !in_floats && !is_float(key_format());
  float reference_product = 0;
  float mean_product = 0;
  int mean_page = -1;
  bool fits = true;
  weight = Weight{kHidden, 0};
  KVATTN_UNROLL
  for (int block = 0; block < kMostDimBlocks; ++block) sums.blocks[block] = matrix_of(0, 0);

  Fetched fetched;
  Tile tile = find_tile(group, 0, tile_keys);
  fetch_tile(call, group, call.k, key_format(), kKeySize, tile, fetched);
  if (uses_reference) note_query_peaks(call, group, queries);
  while (tile.seen != 0) {
    fits = put_keys<T>(group, tile, fetched, uses_reference) && fits;
    barrier();
    if (uses_reference && is_reference_stale(group, tile)) {
      move_reference(group, tile);
      barrier();
      reference_product = times_reference(group, queries);
      put_keys<T>(group, tile, fetched, true);
      barrier();
    }

    if (call.values_in_keys == 0)
      fetch_tile(call, group, call.v, value_format(), kValueSize, tile, fetched);
    const int page = (group.first_key + tile.first) / kPageTokens;
    if (!is_float(key_format()) && call.key_means.data != nullptr && page != mean_page)
      mean_product = times_mean(call, group, page, queries);
    mean_page = page;
    Scores scores = {};
    if (has_rows(group)) scores = score<T>(group, tile, queries, reference_product + mean_product);
    if (kDimWaves > 1) offer_scores(group, tile, scores);
    if (in_floats && group.member == 0)
      atomic_store_explicit(&notes.faulty_keys, 0U, memory_order_relaxed);
    barrier();

    fits = put_values<T>(group, tile, fetched) && fits;
    const Tile next = find_tile(group, tile.first + tile_keys, tile_keys);
    fetch_tile(call, group, call.k, key_format(), kKeySize, next, fetched);
    uint visible = 0;
    if (has_rows(group)) {
      if (kDimWaves > 1) scores = gather_scores(group, tile);
      to_logits(call, group, tile, scores);
      visible = visible_keys(group, tile, scores);
      rescale(sums, to_weights(tile, scores, weight));
    }
    barrier();

    if (in_floats &&
        (atomic_load_explicit(&notes.faulty_keys, memory_order_relaxed) & visible) != 0)
      weight.total = NAN;
    if (has_rows(group)) add_values<T>(group, tile, scores, sums);
    barrier();
    tile = next;
  }
  return fits;
}

// The same answer in all threads.
METAL_FUNC bool halves_sufficed(const thread Group& group, bool fits, thread Rows& sums) {
  float poison = 0;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    if (i / 2 < kValueBlocks)
      poison = fma(sums.blocks[i / 2].thread_elements()[i % 2], 0.0F, poison);
  }
  threadgroup Notes& notes = notes_of(group);
  if (!fits || isnan(poison)) atomic_store_explicit(&notes.needs_floats, 1U, memory_order_relaxed);
  barrier();
  return atomic_load_explicit(&notes.needs_floats, memory_order_relaxed) == 0;
}

// To the output, or to the group's slot in the workspace.
METAL_FUNC void write_results(constant Attention& call, const thread Group& group,
                              thread Rows& sums, Weight weight) {
  const threadgroup RowTerms& terms = terms_of(group, group.row);
  weight.total = sum_along_row(weight.total);
  if (group.row >= group.item.rows) return;
  if (kHasCap == 0) weight.peak += terms.offset;

  constant Destination& to = call.destination;
  const bool is_last = call.items.splits == 1 && call.pass == call.passes - 1;
  const RowIndex at = row_in(call.items, group.item, group.row);
  const Weight carried = {terms.carried_peak, terms.carried_total};
  Weight whole = merged(carried, weight);
  if (is_last) whole = with_sink(whole, to, at);
  const float factor = weight.total == 0 ? 0 : share_of(weight, whole) / weight.total;
  const float carried_share = share_of(carried, whole);

  device uchar* slot = slot_row(call.items, group.index, group.row, kValueSize);
  device uchar* output = is_last ? row_of(to.output, at) : slot + 4 * kSlotMean;
  const int format = is_last ? int(to.output.format) : int(kF32);
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    const int dim = dim_of(group, kValueBlocks, i / 2) + i % 2;
    if (i / 2 >= kValueBlocks || dim >= kValueSize) continue;
    float mean = sums.blocks[i / 2].thread_elements()[i % 2] * factor;
    if (call.pass > 0) mean = fma(load<float>(slot + 4 * (kSlotMean + dim)), carried_share, mean);
    store_float(format, output, dim, mean);
  }
  if (group.dim_wave != 0 || group.column != 0) return;
  if (is_last) {
    store_log_sum_exp(whole, to, at);
  } else {
    store(slot + 4 * kSlotPeak, whole.peak);
    store(slot + 4 * kSlotTotal, whole.total);
  }
}

METAL_FUNC void attend(constant Attention& call, threadgroup uchar* memory, int index, int wave,
                       int lane) {
  if (is_refused(call.refusal)) return;
  const Item item = item_at(call.items, index % call.items.count);
  if (item.rows <= 0) return;
  const Group group = form_group(call, memory, index, item, wave, lane);
  Rows queries;
  load_queries(call, group, queries);
  Rows sums;
  Weight weight;
  if (kHalfKeys == 0 ||
      !halves_sufficed(group, sweep<half>(call, group, kHalfKeys, queries, sums, weight), sums))
    sweep<float>(call, group, kFloatKeys, queries, sums, weight);
  write_results(call, group, sums, weight);
}

}  // namespace msl
