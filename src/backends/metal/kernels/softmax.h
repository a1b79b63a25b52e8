// From products to weights: the logit formula, and one step of the online softmax.

namespace msl {

// A lane's part of its row's products with a tile, which then become logits, and then weights.
struct Scores {
  float values[2 * kMostTileBlocks];
};

// Within the tile.
METAL_FUNC int key_of(const thread Group& group, int i) {
  return i / 2 * kBlock + group.column + i % 2;
}
METAL_FUNC bool is_in(Tile tile, int i) { return i / 2 * kBlock < tile.keys; }

// cap * tanh(x / cap). Near 0 the exponential form would cancel, so a series takes over.
METAL_FUNC float soft_cap(float x, float cap, float inverse_cap) {
  const float y = x * inverse_cap;
  const float square = y * y;
  float series = fma(square, 62.0F / 2835, -17.0F / 315);
  series = fma(series, square, 2.0F / 15);
  series = fma(series, square, -1.0F / 3);
  const float far = fma(1 / (exponential(2 * y) + 1), -2 * cap, cap);
  return square < 0.0625F ? x * fma(series, square, 1.0F) : far;
}

// A hidden key's score may be NaN, so it is replaced, not added to.
METAL_FUNC float biased(constant Attention& call, const threadgroup RowTerms& terms, int key,
                        float logit) {
  if (key < terms.begin || key >= terms.end) return kHidden;
  if (kMaskFormat == 0) {
    if (kHasAlibi == 0) return logit;
    return fma(-(fabs(float(key - terms.nearest)) + terms.beyond), terms.slope, logit);
  }
  const float entry = load_float(kMaskFormat, call.mask.data + terms.mask_offset, key);
  if (entry == kHidden) return kHidden;
  return kHasAlibi != 0 ? fma(entry, terms.slope, logit) : logit + entry;
}

// Without a cap, a row's offset moves all its logits alike, and waits until the end.
METAL_FUNC void to_logits(constant Attention& call, const thread Group& group, Tile tile,
                          thread Scores& scores) {
  const threadgroup RowTerms& terms = terms_of(group, group.row);
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i) {
    if (!is_in(tile, i)) continue;
    const float logit = scores.values[i] * call.scale;
    scores.values[i] =
        kHasCap != 0 ? soft_cap(logit + terms.offset, call.softcap, 1 / call.softcap) : logit;
  }
  if (tile.is_open) return;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i) {
    const int key = group.first_key + tile.first + key_of(group, i);
    if (is_in(tile, i)) scores.values[i] = biased(call, terms, key, scores.values[i]);
  }
}

// A bit for each of the lane's keys that its row sees.
METAL_FUNC uint visible_keys(const thread Group& group, Tile tile, Scores logits) {
  uint visible = 0;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i) {
    if (is_in(tile, i) && logits.values[i] != kHidden) visible |= 1U << key_of(group, i);
  }
  return visible;
}

// Returns what the row's earlier sums shrink by. The weight's total is the lane's own.
METAL_FUNC float to_weights(Tile tile, thread Scores& scores, thread Weight& weight) {
  float peak = weight.peak;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i) {
    if (is_in(tile, i)) peak = fmax(peak, scores.values[i]);
  }
  peak = peak_along_row(peak);
  const float base = finite_peak(peak);
  const float keep = exponential(weight.peak - base);
  float total = 0;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i) {
    if (!is_in(tile, i)) continue;
    scores.values[i] = exponential(scores.values[i] - base);
    total += scores.values[i];
  }
  weight = Weight{peak, fma(weight.total, keep, total)};
  return keep;
}

}  // namespace msl
