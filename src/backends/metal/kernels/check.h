// Looks for faults in a call's index arrays, which the host cannot read. A group takes a sequence.

namespace msl {

// Reports the entry unless it is from `low` to `high`.
METAL_FUNC bool holds(constant Check& call, int kind, constant Indices& indices, long entry,
                      long low, long high, RowIndex at) {
  if (indices.data == nullptr) return true;
  const long found = load_index(indices, entry);
  if (found >= low && found <= high) return true;
  if (report(call.fault, call.refusal, kind, at)) {
    call.fault->found = found;
    call.fault->limit = high;
  }
  return false;
}

METAL_FUNC void check(constant Check& call, int index, int member) {
  constant Sequences& sequences = call.sequences;
  const int batch = call.first_batch + index;
  const long far = call.max_position;
  RowIndex at = {batch, 0, 0};
  constant Indices& starts = call.query_starts;
  if (starts.data != nullptr && holds(call, kStart, starts, batch, 0, call.tokens, at)) {
    const long start = load_index(starts, batch);
    holds(call, kStart, starts, batch + 1, start,
          least<long>(start + call.max_queries, call.tokens), RowIndex{batch + 1, 0, start});
  }
  if (!holds(call, kQueryPosition, sequences.query_positions, batch, -far, far, at) ||
      !holds(call, kKeyPosition, sequences.key_positions, batch, -far, far, at) ||
      !holds(call, kKeyLength, sequences.key_lengths, batch, 0, sequences.keys, at) ||
      sequences.block_table.data == nullptr) {
    return;
  }
  const long keys = entry_or(sequences.key_lengths, batch, sequences.keys);
  for (long page = member; page * sequences.page_tokens < keys; page += kUtilityThreads) {
    at.token = page * sequences.page_tokens;
    holds(call, kPage, sequences.block_table, at.batch * sequences.table_width + page, 0,
          call.pages - 1, at);
  }
}

}  // namespace msl
