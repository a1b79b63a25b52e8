// Items, and partial results: a row's weight over some keys, and the mean of V under it.

namespace msl {

struct Item {
  int batch, group;
  int first_row, rows;  // of the group's, where heads run fastest; a short sequence may have none
};

// A sequence's tokens of Q.
struct Tokens {
  int first, count;
};

METAL_FUNC Tokens tokens_of(constant Items& items, int batch) {
  if (items.query_starts.data == nullptr) return {0, items.queries};
  const int first = int(load_index(items.query_starts, batch));
  return {first, int(load_index(items.query_starts, batch + 1)) - first};
}

// Late queries see the most keys, so they go first.
METAL_FUNC Item item_at(constant Items& items, int in_launch) {
  const long index = items.first + in_launch;
  const long sequence = index / items.groups;
  const int batch = int(sequence % items.batches);
  const Tokens tokens = tokens_of(items, batch);
  const bool is_served = tokens.count >= items.fewest_queries && tokens.count <= items.queries;
  const int before = (items.items_per_group - 1 - int(sequence / items.batches)) * items.item_rows;
  return {batch, int(index % items.groups), tokens.first * items.group_size + before,
          is_served ? least<int>(items.item_rows, tokens.count * items.group_size - before) : 0};
}

// Spare rows repeat the last one.
METAL_FUNC RowIndex row_in(constant Items& items, Item item, int row) {
  const int index = item.first_row + least(row, item.rows - 1);
  return {item.batch, item.group * items.group_size + index % items.group_size,
          index / items.group_size};
}

// Floats: the peak, the total, and then the mean. `slot` is split * items.count + the item's
// number in the launch.
enum SlotFloat { kSlotPeak, kSlotTotal, kSlotMean };
METAL_FUNC device uchar* slot_row(constant Items& items, int slot, int row, int size) {
  return items.slots + (long(slot) * items.item_rows + row) * (kSlotMean + size) * 4;
}

struct Weight {
  float peak;   // the greatest logit
  float total;  // the sum of exp(logit - peak); 0 exactly when no key was seen
};

METAL_FUNC Weight weight_in(const device uchar* slot) {
  return {load<float>(slot + 4 * kSlotPeak), load<float>(slot + 4 * kSlotTotal)};
}

// What to subtract from logits. A row that has seen nothing must not get -inf minus -inf.
METAL_FUNC float finite_peak(float peak) { return fmax(peak, -FLT_MAX); }

// A part's total, against a peak that is at least its own.
METAL_FUNC float total_at(Weight part, float peak) {
  return part.total == 0 ? 0 : part.total * exponential(part.peak - finite_peak(peak));
}

METAL_FUNC Weight merged(Weight a, Weight b) {
  const float peak = fmax(a.peak, b.peak);
  return {peak, total_at(a, peak) + total_at(b, peak)};
}

METAL_FUNC float share_of(Weight part, Weight whole) {
  return part.total == 0 ? 0 : total_at(part, whole.peak) / whole.total;
}

METAL_FUNC Weight with_sink(Weight weight, constant Destination& to, RowIndex at) {
  if (to.sinks.data == nullptr) return weight;
  const float sink = load_scalar(to.sinks, RowIndex{0, at.head, 0});
  return sink == kHidden ? weight : merged(weight, Weight{sink, 1});
}

METAL_FUNC void store_log_sum_exp(Weight whole, constant Destination& to, RowIndex at) {
  if (to.log_sum_exp.data == nullptr) return;
  store_float(kF32, row_of(to.log_sum_exp, at), 0,
              whole.total == 0 ? float(kHidden) : fma(log2(whole.total), kLn2, whole.peak));
}

}  // namespace msl
