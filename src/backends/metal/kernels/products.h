// The two products of a wave's rows with a tile. Q, the weights and all sums are f32.

namespace msl {

// A wave's rows along its share of the head's dimensions: Q, or the sums of V.
struct Rows {
  simdgroup_float8x8 blocks[kMostDimBlocks];
};

// Of the lane's first value in a block.
METAL_FUNC int dim_of(const thread Group& group, int blocks, int block) {
  return (group.dim_wave * blocks + block) * kBlock + group.column;
}

METAL_FUNC simdgroup_float8x8 matrix_of(float first, float second) {
  simdgroup_float8x8 result;
  result.thread_elements()[0] = first;
  result.thread_elements()[1] = second;
  return result;
}

METAL_FUNC void load_queries(constant Attention& call, const thread Group& group,
                             thread Rows& queries) {
  const device uchar* row = row_of(call.q, row_in(call.items, group.item, group.row));
  KVATTN_UNROLL
  for (int block = 0; block < kMostDimBlocks; ++block) {
    if (block >= kKeyBlocks) continue;
    const int dim = dim_of(group, kKeyBlocks, block);
    queries.blocks[block] =
        matrix_of(dim < kKeySize ? load_float(call.q.format, row, dim) : 0,
                  dim + 1 < kKeySize ? load_float(call.q.format, row, dim + 1) : 0);
  }
}

template <typename T>
METAL_FUNC simdgroup_matrix<T, 8, 8> load_block(const thread Group& group, int key_block,
                                                int dim_block, bool transposed) {
  const int stride = tile_stride<T>();
  const threadgroup T* from =
      shared_at<T>(group, kTileAt) + (key_block * stride + dim_block) * kBlock;
  simdgroup_matrix<T, 8, 8> result;
  simdgroup_load(result, from, ulong(stride), ulong2{0, 0}, transposed);
  return result;
}

template <typename T>
METAL_FUNC Scores score(const thread Group& group, Tile tile, thread Rows& queries,
                        float reference_product) {
  simdgroup_float8x8 sums[kMostTileBlocks];
  KVATTN_UNROLL
  for (int key = 0; key < kMostTileBlocks; ++key) sums[key] = matrix_of(0, 0);
  KVATTN_UNROLL
  for (int dim = 0; dim < kMostDimBlocks; ++dim) {
    KVATTN_UNROLL
    for (int key = 0; key < kMostTileBlocks; ++key) {
      if (dim >= kKeyBlocks || key * kBlock >= tile.keys) continue;
      simdgroup_matrix<T, 8, 8> keys =
          load_block<T>(group, key, group.dim_wave * kKeyBlocks + dim, true);
      simdgroup_multiply_accumulate(sums[key], queries.blocks[dim], keys, sums[key]);
    }
  }
  Scores scores;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; ++i)
    scores.values[i] = sums[i / 2].thread_elements()[i % 2] + reference_product;
  return scores;
}

// Where waves that share out a head's dimensions hand one another their scores.
METAL_FUNC threadgroup float2& exchange_at(const thread Group& group, Tile tile, int dim_wave,
                                           int block) {
  const int wave = group.row_wave * kDimWaves + dim_wave;
  return shared_at<float2>(
      group, kExchangeAt)[(wave * (tile.keys / kBlock) + block) * kLanes + group.lane];
}

METAL_FUNC void offer_scores(const thread Group& group, Tile tile, Scores scores) {
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostTileBlocks; i += 2) {
    if (is_in(tile, i))
      exchange_at(group, tile, group.dim_wave, i / 2) =
          float2{scores.values[i], scores.values[i + 1]};
  }
}

// In one order, so that all the waves get the same bits.
METAL_FUNC Scores gather_scores(const thread Group& group, Tile tile) {
  Scores scores = {};
  for (int wave = 0; wave < kDimWaves; ++wave) {
    KVATTN_UNROLL
    for (int i = 0; i < 2 * kMostTileBlocks; i += 2) {
      if (!is_in(tile, i)) continue;
      const float2 two = exchange_at(group, tile, wave, i / 2);
      scores.values[i] += two[0];
      scores.values[i + 1] += two[1];
    }
  }
  return scores;
}

// Peaks soon stop rising, and then this is skipped.
METAL_FUNC void rescale(thread Rows& sums, float keep) {
  if (simd_all(keep == 1)) return;
  KVATTN_UNROLL
  for (int i = 0; i < 2 * kMostDimBlocks; ++i) {
    if (i / 2 < kValueBlocks) sums.blocks[i / 2].thread_elements()[i % 2] *= keep;
  }
}

template <typename T>
METAL_FUNC void add_values(const thread Group& group, Tile tile, Scores weights,
                           thread Rows& sums) {
  KVATTN_UNROLL
  for (int key = 0; key < kMostTileBlocks; ++key) {
    simdgroup_float8x8 rows = matrix_of(weights.values[2 * key], weights.values[2 * key + 1]);
    KVATTN_UNROLL
    for (int dim = 0; dim < kMostDimBlocks; ++dim) {
      if (dim >= kValueBlocks || key * kBlock >= tile.keys) continue;
      simdgroup_matrix<T, 8, 8> values =
          load_block<T>(group, key, group.dim_wave * kValueBlocks + dim, false);
      simdgroup_multiply_accumulate(sums.blocks[dim], rows, values, sums.blocks[dim]);
    }
  }
}

}  // namespace msl
