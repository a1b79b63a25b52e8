// The contract between the engine, which knows no instruction set, and the kernels, which are
// written once over simd/ and compiled for each. Kernels hold no state and allocate nothing.
//
// An unpacker turns some keys' rows of K or V into a Tile, and goes by the format's layout. A
// multiplier takes rows of Q or of softmax weights times a Tile, and goes by the width of its
// words. What a row gets never depends on the rows beside it, or on keys whose weight is zero.
#pragma once

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/prefetcher.h"
#include "core/integers.h"
#include "core/partial.h"
#include "core/problem.h"
#include "formats/format.h"
#include "formats/rotation.h"

namespace kvattn::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kTileKeys = 128;     // the most; also the stride of every array over keys
inline constexpr int kMaxPanelRows = 32;  // rows whose scores are held at a time

// Rows in scratch memory are padded with zeros to a multiple of this many values.
inline constexpr int kRowPadding = 32;
constexpr int padded_size(int64_t size) { return static_cast<int>(round_up(size, kRowPadding)); }

// An unpacker leaves a row's values in whatever order is cheapest. The engine puts Q in that order
// once, and puts the output back once. Of every order.size() values, position p holds element
// order[p]. Empty for the natural order.
using Order = std::span<const uint8_t>;

// Of a tile's keys a row sees none; all, with nothing to add to their logits; or anything else.
enum class Coverage : uint8_t { hidden, open, mixed };

// One head of some keys, in the cache or staged as f32.
struct CacheRows {
  const std::byte* const* tokens;
  int64_t head_offset;
  int count;  // a multiple of Kernels::key_step; the last key is repeated to fill it
  int size, bytes;
  int64_t token_stride = 0;  // if interleaved, when a tile is found from its first token alone
};

// K or V of one head as levels: value = level * scale + minimum, with a scale and a minimum for
// each block of a row. A word is one f32, or two int16 or four bytes that are neighbours along the
// summed axis. A strip is two vectors wide, and a lane of it is one sum of the product:
//
//   K   [strip of keys][word of dimensions][2 * lanes keys]
//   V   [strip of dimensions][word of keys][2 * lanes dimensions]
//
// So no sum crosses lanes, and a page that is stored in this order needs no transposition.
struct Tile {
  float* words = nullptr;
  int strip_words = 0;  // in each lane
  int blocks = 1;
  // [block][key]
  float* scales = nullptr;
  float* magnitudes = nullptr;  // of V's scales; for K just [key], the 4-norm of a key's scales
  float* minima = nullptr;      // null if the format has none
  float* shifts = nullptr;      // for V in bytes: the part of each minimum that counts as levels
};

// What kernels need of a block format beyond its layout, so that formats share their code.
struct BlockLevels {
  int block_values = 0, block_bytes = 0, low_offset = 0, high_offset = 0, minimum_offset = 0;
  int zero = 0;
  std::array<float, 16> exact{};
  // As integers, which are centred on 0.
  int limit = 0;   // the greatest magnitude
  float step = 1;  // the value of 1
  std::array<int8_t, 16> low_bytes{}, high_bytes{};
};

struct FormatKernels;

struct UnpackJob {
  const FormatKernels& format;
  const BlockLevels& levels;
  CacheRows rows;
  const Tile& tile;
  float* scratch;  // for `lanes` padded rows
  Prefetcher& prefetcher;
};

// How a row of Q is stored for a multiplier: `words`, then QueryTerms for each block. In bytes, a
// second plane follows the first, and holds what that lost in rounding.
struct QueryTerms {
  float step, offset;  // block's score = (integer sum * step + offset) * the key's scale
  float sum;           // of the unrounded values, for the key's minimum
  // With bytes: the greatest sum of the values of one sign, at two neighbouring bytes of all words.
  float reach;
};
inline constexpr int kQueryTerms = sizeof(QueryTerms) / sizeof(float);
struct QueryLayout {
  int words, blocks, planes;

  [[nodiscard]] constexpr int plane_stride() const {
    return static_cast<int>(round_up(words + kQueryTerms * blocks, kMaxLanes));
  }
  [[nodiscard]] constexpr int row_stride() const { return planes * plane_stride(); }
};

// Times a key's magnitude, the error of a logit after each plane.
using QueryErrors = std::array<float, 2>;

// Kernels that read rows in place take `cache`, and the others `tile`.
struct Operand {
  const Tile* tile;
  CacheRows cache;
};

struct ScoreJob {
  Operand keys;
  Range range;  // of keys, in multiples of key_step
  int rows;
  const float* queries;  // one plane of the first row
  QueryLayout layout;
  bool adds;      // to the scores, as the second plane does
  float* scores;  // [row][key]
  Prefetcher& prefetcher;
};

// One row's logits = cap(scores + offset) + slope * bias.
struct LogitJob {
  float* scores;
  Range range;
  float offset, softcap, slope;
  const float* bias;  // kHidden for a hidden key; may be null
};

struct SoftmaxJob {
  float* scores;  // logits, which become weights
  Range range;
  int rows;
  SoftmaxState* states;
  float* rescales;       // out: what each row's earlier sums shrink by
  const float* offsets;  // still to be added to each row's logits; may be null
  Prefetcher& prefetcher;
};

// sums = sums * rescale + weights times V
struct ValueJob {
  Operand values;
  const BlockLevels& levels;
  Range range;
  int rows;
  const float* weights;  // [row][key]
  const float* rescales;
  float* sums;  // [row][padded]
  Prefetcher& prefetcher;
};

// One way from the cache to a product.
struct Pipeline {
  const char* arithmetic = nullptr;  // null if the instruction set lacks it
  int word_values = 1;
  void (*unpack)(const UnpackJob&) = nullptr;  // null for rows that are multiplied in place
  BlockLevels levels{};                        // block_values is 0 if a row is one block
  Order order{};                               // if it has blocks; else that of to_floats
  bool has_words = true;                       // or else `unpack` gives only the scales
};

struct KeyPipeline : Pipeline {
  QueryErrors (*quantize_query)(const KeyPipeline&, const float* row, int padded, float scale,
                                QueryLayout, float* out) = nullptr;
  void (*score)(const ScoreJob&) = nullptr;
  float query_length = 0;  // the most, in steps, at which a block's sum fits int32
  float code_bias = 0;     // by how much what is multiplied exceeds K's levels
  float noise = 0;         // a logit's error over Q's step and K's scale; 0 in f32
};

struct ValuePipeline : Pipeline {
  void (*softmax)(const SoftmaxJob&) = nullptr;
  void (*accumulate)(const ValueJob&) = nullptr;
};

// One block of channels; see kernels/feedback.h.
struct FeedbackJob {
  int size, rotation;
  const float* queries;  // not rotated
  int query_count, stride;
  const float* earlier;  // moments, as core/sealing.h has them; may be null
  float* moments;        // out: those with the queries'
  float* factor;         // out: [size][size]
};

// One head of a page, from rows of f32.
struct UniformJob {
  int bits;
  const float* rows;
  ptrdiff_t size, stride;
  const float* factors;  // for each block of channels, at its first * kMomentBlock; may be null
  float* scratch;        // for 12 * lanes rows
  std::byte* const* out;
};

struct FormatKernels {
  // The reference decoder's values, padded, in `order`.
  void to_floats(const std::byte* row, int size, float* out) const {
    decode(*this, row, size, out);
  }
  void (*decode)(const FormatKernels&, const std::byte* row, int size, float* out);
  Order order{};

  // Floats are multiplied in place, if their size is a multiple of `lanes`. Blocks are unpacked to
  // their own levels.
  KeyPipeline keys{};
  ValuePipeline values{};
  // In f32, for an interleaved page, whose rows are not there to be read one by one.
  KeyPipeline float_keys{};
  ValuePipeline float_values{};

  // The reference encoder's bytes. Floats: `count` values to out[0]. Blocks: reads `lanes` blocks,
  // and writes the first `count` to out[i].
  void (*encode)(const float* values, int count, std::byte* const* out) = nullptr;
};

struct Kernels {
  int lanes, key_step, panel_rows;
  std::array<FormatKernels, kFormats.size()> formats;
  // For any format, by way of to_floats. In int16 a row gets one scale, which suits many rows best.
  KeyPipeline keys_f32, keys_int16;
  ValuePipeline values_int16;

  // Of the values whose bias is not kHidden, or of all without a bias. NaN wins.
  float (*greatest_visible)(const float* values, const float* bias, Range);
  void (*finish_logits)(const LogitJob&);
  // Adds the keys of one partial result to another; see merge_row.
  void (*merge_rows)(SoftmaxState* states, float* sums, const SoftmaxState* others,
                     const float* other_sums, int rows, int padded);
  float (*greatest_magnitude)(const float* row, int padded);
  // products[i] = scale * dot(rows[i], key)
  void (*multiply_by_key)(const float* rows, int count, int padded, const float* key, float scale,
                          float* products);

  // Each `width` of `count` values; see rotate_runs.
  void (*rotate)(float* row, int count, int width, Direction);
  void (*prepare_feedback)(const FeedbackJob&);
  void (*encode_uniform)(const UniformJob&);

  // `hidden` is the pattern of -infinity, over 32 bits.
  Coverage (*survey_mask)(const std::byte* entries, int64_t bytes, uint32_t hidden);
  // Bit i tells whether bias[i] is other than kHidden, for 64 entries.
  uint64_t (*visible_bits)(const float* bias);

  [[nodiscard]] constexpr const FormatKernels& of(const Format& format) const {
    return formats[index_of(format)];
  }
};

}  // namespace kvattn::cpu
