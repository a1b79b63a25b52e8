// FlashAttention's inner loop for one block of rows. For each tile of keys and each panel of rows:
//
//   scores  = Q times the K tile                      kernels/unpack.h, kernels/multiply.h
//   weights = exp(logits - row_max), online           kernels/softmax.h
//   sums    = sums * rescale + weights times V tile   kernels/unpack.h, kernels/multiply.h
#pragma once

#include "backends/cpu/listed_tile.h"
#include "backends/cpu/masking.h"
#include "backends/cpu/merger.h"
#include "backends/cpu/tile.h"

namespace kvattn::cpu {

class BlockAttention {
 public:
  BlockAttention(const Tiling& tiling, Arena& arena);

  // Returns the whole tiles among `keys` from the first that a row sees to the last.
  Range begin(const RowBlock& block, Range keys);
  void begin_leaf(const PartialRows& into);
  // Names the tile that will follow the next one. It may be empty.
  void prefetch(const RowBlock& block, Range tile);
  void attend(Range tile);
  // If not, nothing has been written since begin_leaf().
  [[nodiscard]] bool saw_keys() const { return saw_keys_; }

  // For any block. Changes the sums.
  void write_output(const RowBlock& block, const PartialRows& rows) const;

 private:
  using Tokens = std::array<const std::byte*, kTileKeys>;

  // Neighbouring rows of a group that have the same mask, as a query's heads mostly do.
  struct MaskedRows {
    Range rows;
    MaskRow mask;
    MaskExtent extent;
    Coverage coverage;  // of the current tile
  };

  struct RowTerms {
    float offset, slope;
    QueryErrors errors;
  };

  // Neighbouring rows of a group that go through a tile together.
  struct Panel {
    Range rows;  // of the block
    Range keys;  // within the tile: all that they see, in whole steps
    bool hides_keys = false;
    std::array<const float*, kMaxPanelRows> bias;  // for each row; null if it is open
  };

  QueryErrors load_query(int64_t row, const KeyPipeline& pipeline, float* out) const;
  void load_queries();
  void follow_page(int64_t key);
  void attend_group(int64_t group, Range tile);
  void attend_gathered(int64_t group, Range rows, float* bias, const KeySet& visible);
  void attend_panel(const Panel& panel);
  void score(const Panel& panel);
  void refine_scores(const Panel& panel);

  const Tiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  Masking masking_;
  Prefetcher prefetcher_;
  HeadTiles tiles_;
  ListedTile listed_;
  QueryLayout layout_, float_layout_;
  int value_size_;

  float* queries_;
  RowTerms* terms_;
  MaskedRows* masked_;
  float* scores_;  // [panel row][key]
  float* bias_;    // the same, for rows that need one
  float* query_;   // one row as f32, and then a few as the f32 multiplier takes them
  // With key means: the block's Q in f32, and what the mean of one page adds to each row's logits.
  float* plain_queries_;
  float* mean_logits_;
  int64_t mean_page_ = -1;

  RowBlock block_;
  Range scanned_keys_;
  int64_t masked_count_ = 0;
  PartialRows into_{};
  bool saw_keys_ = false, has_queries_ = false;
  std::array<Tokens, 2> tokens_, gathered_tokens_, next_tokens_;  // K, then V
};

}  // namespace kvattn::cpu
