// The contract between the engines, which know no instruction set, and the kernels, which are
// written once over simd/ and compiled for each. Kernels hold no state and allocate nothing.
//
// Rows in scratch memory are padded with zeros to whole groups of kGroup values. A format's decoder
// leaves values in whatever order is cheapest; engines put Q in that order once, and put the output
// back once.
#pragma once

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/lookahead.h"
#include "core/integers.h"
#include "core/partial.h"
#include "core/problem.h"
#include "formats/format.h"

namespace kvattn::cpu {

inline constexpr int kGroup = 32;
inline constexpr int kMaxLanes = 16;

// Of every order.size() values, position p holds element order[p]. Empty for the natural order.
using Order = std::span<const uint8_t>;

template <int Size, class ElementAt>
constexpr std::array<uint8_t, Size> make_order(ElementAt element_at) {
  std::array<uint8_t, Size> order{};
  for (int position = 0; position < Size; ++position) order[position] = element_at(position);
  return order;
}

// ---- Masks ----

// What one query sees.
struct MaskRow {
  const std::byte* entries = nullptr;  // null without a mask tensor
  Range window;
  int64_t position = 0;
  int64_t batch = 0;

  bool operator==(const MaskRow&) const = default;
};

enum class Coverage : uint8_t { hidden, open, mixed };  // open: all visible, and nothing to add

// ---- Prefill: many rows against a decoded tile ----
//
// A panel is two vectors of rows. Its queries, scores and sums all have the layout
// [index][panel row], so a lane is a row and no sum crosses lanes. A word is one f32, or two
// int16 or four bytes that are neighbours along the summed axis.

inline constexpr int kTileKeys = 128;
inline constexpr int kKeyStep = 8;  // panels work on multiples of this many keys
inline constexpr int kMaxPanelRows = 2 * kMaxLanes;
// V tiles have the layout [vector of dimensions][word of keys][lane]. The spare words keep the
// vectors of one key out of each other's cache sets.
constexpr int value_tile_words(int keys_per_word) { return kTileKeys / keys_per_word + 2; }
// Q and K rows get this Euclidean length, so by Cauchy-Schwarz their dot product fits int32.
inline constexpr float kRowLength = 32700;

using PanelFloats = std::array<float, kMaxPanelRows>;

using TileFloats = std::array<float, kTileKeys>;

struct ValueTile {  // NOLINT(clang-analyzer-optin.performance.Padding): one per thread
  float* words;
  float* column_sums;                    // for bytes only
  alignas(kCacheLine) TileFloats peaks;  // each row's greatest magnitude
  TileFloats logs;                       // a little above the natural log of each peak
  // A row that is not finite is stored as zeros, since 0 * NaN would reach queries that do not see
  // it.
  std::array<uint64_t, kTileKeys / 64> faulty;
  bool coarse;  // whether a row is too uneven for bytes
};

// Over the keys of a tile, for each row.
struct alignas(kCacheLine) PanelExtremes {
  PanelFloats peaks;    // the greatest score
  PanelFloats loudest;  // the greatest sum of a score and its V row's log
};

struct PanelScores {
  const void* queries;  // [word][row]
  const void* keys;     // [key][key_stride words]
  int key_stride, words, count;
  const float* key_factors;  // for int16 only
  const float* row_factors;
  const float* value_logs;
  float* scores;  // [key][row]
  PanelExtremes* extremes;
  Errands* errands;
};

struct PanelLogits {
  float* scores;
  int count;
  const float* offsets;  // per row; may be null
  float softcap;
  const float* bias;  // [key][row], with kHidden for a hidden key; may be null
  const float* slopes;
};

// One step of the online softmax: folds keys [first, first + count) of a tile into a panel.
struct PanelValues {
  float* scores;  // of key `first` on; overwritten
  int first, count;
  const PanelExtremes* extremes;  // null if the scores have changed since
  const ValueTile* values;
  int size;
  float* peaks;
  float* totals;
  float* sums;  // [dimension][row]
  Errands* errands;
};

// P.V in one arithmetic.
struct ValueKernels {
  // Stores `lanes` rows, [row][padded], from `key` on. Changes them.
  void (*pack)(float* rows, int size, int key, ValueTile&) = nullptr;
  // After the last of `count` rows; may be null.
  void (*close)(int count, int size, ValueTile&) = nullptr;
  void (*accumulate)(const PanelValues&) = nullptr;
};

// ---- Decode: a few rows against the cache itself ----
//
// Kernels get a list of just the visible keys, so they never touch a hidden cell. What a row
// gets does not depend on the rows beside it.

inline constexpr int kStreamKeys = 128;  // the most in a tile

struct CacheRows {
  // The last one is repeated up to a multiple of kGroup entries.
  const std::byte* const* tokens;
  int64_t head_offset;
  int count, size;
  Lookahead* ahead;  // moves on by the bytes that are read; may be null
};

struct StreamScores {
  CacheRows keys;
  int rows;
  const float* queries;  // [row][padded]: f32, or what quantize_query wrote there
  float* scores;         // [row][kStreamKeys]
  float* scratch;        // room for the keys as f32
};

// A row's share of the logit formula.
struct RowTerms {
  float factor, offset, slope;
};

struct StreamSoftmax {
  float* scores;  // become weights, with zeros up to a multiple of kGroup
  int rows, count;
  const RowTerms* terms;
  float softcap;
  const float* bias;  // per key; may be null
  Weight* weights;
  float* keep;  // out: what each row's earlier sums shrink by
};

struct StreamValues {
  CacheRows values;
  int rows;
  const float* weights;  // [row][kStreamKeys]
  const float* keep;
  float* sums;  // [row][padded]
};

// ---- Tables ----

struct FormatKernels {
  void (*to_floats)(const std::byte* row, int size, float* padded);
  Order order{};  // of to_floats and accumulate

  // Null if the format must go through to_floats. A float format needs a size that is a multiple
  // of `lanes`. A block format runs in integers, and `score` then returns a generous estimate of
  // the greatest Euclidean length of a key.
  float (*score)(const StreamScores&) = nullptr;
  void (*accumulate)(const StreamValues&) = nullptr;
  // For block formats: takes Q in score_order, and returns the value of one step.
  float (*quantize_query)(const float* row, int size, float* out) = nullptr;
  Order score_order{};
  const char* arithmetic = "f32";  // of score and accumulate

  // The reference encoder's bytes. Floats: `count` values to out[0]. Blocks: reads `lanes` blocks,
  // and writes the first `count` to out[i].
  void (*encode)(const float* values, int count, std::byte* const* out) = nullptr;
};

struct Kernels {
  int lanes;
  std::array<FormatKernels, kFormats.size()> formats;

  // Looks at `bytes` of each row's entries. `hidden` is the pattern of -infinity, over 32 bits.
  Coverage (*survey_mask)(std::span<const MaskRow> rows, Range bytes, uint32_t hidden);
  // Bit i tells whether bias[i] is other than kHidden, for 64 entries.
  uint64_t (*visible_bits)(const float* bias);

  // Between panel_rows() rows of `words`, a multiple of `lanes`, and [word][row].
  void (*rows_to_panel)(const void* const* rows, int words, void* panel);
  void (*panel_to_rows)(const void* panel, int words, void* rows);
  void (*finish_logits)(const PanelLogits&);
  void (*score_f32)(const PanelScores&);
  ValueKernels values_f32;

  void (*stream_softmax)(const StreamSoftmax&);
  // Adds the keys of one partial result to another; see merge_row.
  void (*merge_rows)(Weight* weights, float* sums, const Weight* others, const float* other_sums,
                     int rows, int padded);
  float (*greatest_magnitude)(const float* row, int padded);

  // The rest is null where it would be no faster than the above.
  // Scales `lanes` rows to kRowLength as int16, `stride` words apart, which may be in place. Gives
  // the worth of each row's steps: never 0 or NaN, but maybe infinite.
  void (*quantize_rows)(const float* rows, int padded, float* out, int stride,
                        float* steps) = nullptr;
  void (*score_int16)(const PanelScores&) = nullptr;
  ValueKernels values_int16{}, values_int8{};

  [[nodiscard]] constexpr int panel_rows() const { return 2 * lanes; }
  [[nodiscard]] constexpr const FormatKernels& of(const Format& format) const {
    return formats[index_of(format)];
  }
};

}  // namespace kvattn::cpu
