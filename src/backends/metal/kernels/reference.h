// The reference key, which is taken off a block format's K before it is rounded to f16. Without
// one, a large offset in a channel would use up the 11 bits.
//
// It starts at zero and follows the offset, which rotary positions turn. Two seen keys of each
// decoded tile show what is left of that. If it matters to the logits, the reference moves and the
// tile is decoded again; keys without a large offset never pay for that.

namespace msl {

// Of the offset's terms in a logit. Rounding errs by 2e-4 of each, so this much costs the output
// less than a tenth of the bound for hard data.
constant constexpr float kMostOffsetEnergy = 128;

// For each channel, the bits of the greatest magnitude of scale * Q over the rows.
METAL_FUNC threadgroup atomic_uint* query_peaks(const thread Group& group) {
  return shared_at<atomic_uint>(group, kReferenceAt + 2 * row_units() * kUnit);
}

// They are ready after the next barrier.
METAL_FUNC void note_query_peaks(constant Attention& call, const thread Group& group,
                                 thread Rows& queries) {
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    if (i / 2 >= kKeyBlocks) continue;
    const float peak = fabs(queries.blocks[i / 2].thread_elements()[i % 2] * call.scale);
    atomic_fetch_max_explicit(query_peaks(group) + dim_of(group, kKeyBlocks, i / 2) + i % 2,
                              as_type<uint>(peak), memory_order_relaxed);
  }
}

// Where two keys start in a tile of f16, in elements.
struct KeyPair {
  int first, second;
};

// Two of a tile's seen keys from the middle of them all, at least 8 apart if there are such.
METAL_FUNC KeyPair central_keys(Tile tile) {
  const int low = int(ctz(tile.seen));
  const int high = 31 - int(clz(tile.seen));
  const int first = greatest((low + high + 1) / 2 - 4, low);
  const int second = least(first + 8, high);
  return {(first - int(clz(tile.seen << (31 - first)))) * tile_stride<half>(),
          (second + int(ctz(tile.seen >> second))) * tile_stride<half>()};
}

// Every wave works this out, to the same bits, which saves a barrier. A channel in which the two
// keys differ in sign counts against an offset, so noise cancels.
METAL_FUNC bool is_reference_stale(const thread Group& group, Tile tile) {
  const threadgroup half* keys = shared_at<half>(group, kTileAt);
  const KeyPair pair = central_keys(tile);
  float energy = 0;
  for (int dim = group.lane; dim < kKeySize; dim += kLanes) {
    const float a = keys[pair.first + dim];
    const float b = keys[pair.second + dim];
    const uint peak = atomic_load_explicit(query_peaks(group) + dim, memory_order_relaxed);
    const float logit = least(fabs(a), fabs(b)) * as_type<float>(peak);
    energy = fma(logit, a * b < 0 ? -logit : logit, energy);
  }
  KVATTN_UNROLL
  for (int lanes = 1; lanes < kLanes; lanes *= 2) energy += simd_shuffle_xor(energy, ushort(lanes));
  return energy > kMostOffsetEnergy || !isfinite(energy);
}

// In each channel, to the median of itself and the two keys, which a short run of wild keys cannot
// spoil.
METAL_FUNC void move_reference(const thread Group& group, Tile tile) {
  const threadgroup half* keys = shared_at<half>(group, kTileAt);
  threadgroup half* reference = shared_at<half>(group, kReferenceAt);
  const KeyPair pair = central_keys(tile);
  for (int dim = group.member; dim < kKeySize; dim += group_threads()) {
    const float a = keys[pair.first + dim];
    const float b = keys[pair.second + dim];
    reference[dim] = half(float(reference[dim]) + clamped(0.0F, least(a, b), greatest(a, b)));
  }
}

// What taking the reference off K takes off the row's products, over the wave's dimensions.
METAL_FUNC float times_reference(const thread Group& group, thread Rows& queries) {
  float product = 0;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    if (i / 2 >= kKeyBlocks) continue;
    const half entry =
        shared_at<half>(group, kReferenceAt)[dim_of(group, kKeyBlocks, i / 2) + i % 2];
    product = fma(queries.blocks[i / 2].thread_elements()[i % 2], float(entry), product);
  }
  return sum_along_row(product);
}

}  // namespace msl
