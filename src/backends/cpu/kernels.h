// The contract between the engines, which know no instruction set, and the kernels, which are
// written once over simd/ and compiled for each. Kernels hold no state and allocate nothing.
//
// Rows in scratch memory are padded with zeros to whole groups of kGroup values. Within a group,
// a format's decoder leaves values in whatever order is cheapest; engines put Q in that order
// once, and put the output back once.
#pragma once

#include "core/integers.h"
#include "core/partial.h"
#include "formats/format.h"

namespace kvattn::cpu {

inline constexpr int kGroup = 32;
inline constexpr int kCacheLine = 64;

// Position p of a group holds element order[p].
using Order = std::array<uint8_t, kGroup>;

template <class ElementAt>
constexpr Order make_order(ElementAt element_at) {
  Order order{};
  for (int position = 0; position < kGroup; ++position) order[position] = element_at(position);
  return order;
}
inline constexpr Order kNaturalOrder = make_order([](int position) { return position; });

// ---- Masks ----

// What one query sees.
struct MaskRow {
  const std::byte* entries = nullptr;  // null without a mask tensor
  Range window;
  int64_t position = 0;

  bool operator==(const MaskRow&) const = default;
};

enum class Coverage { hidden, open, mixed };  // open: all visible, and nothing to add

// ---- Prefill: many rows against a decoded tile ----
//
// A panel is two vectors of rows. Its queries, scores and sums all have the layout
// [index][panel row], so a lane is a row and no sum crosses lanes. A word is one f32, or two
// int16 that are neighbours along the summed axis.

inline constexpr int kTileKeys = 128;
inline constexpr int kKeyStep = 8;  // panels work on multiples of this many keys
inline constexpr int kMaxPanelRows = 32;
// V tiles have the layout [vector of dimensions][word of keys][lane]. The spare words keep the
// vectors of one key out of each other's cache sets.
inline constexpr int kValueTileWords = kTileKeys + 2;
// Q and K rows get this Euclidean length, so by Cauchy-Schwarz their dot product fits int32.
inline constexpr float kRowLength = 32700;

using PanelFloats = std::array<float, kMaxPanelRows>;

struct PanelScores {
  const void* queries;  // [word][row]
  const void* keys;     // [key][key_stride words]
  int key_stride, words, count;
  const float* key_factors;  // for int16 only
  const float* row_factors;
  float* scores;  // [key][row]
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
  const void* values;
  const float* value_peaks;  // each V row's greatest magnitude
  int size;
  float* peaks;
  float* totals;
  float* sums;  // [dimension][row]
};

struct PanelKernels {
  void (*score)(const PanelScores&);
  // Stores two neighbouring rows, [2][padded], at an even key of a V tile. A row that is not
  // finite is stored as zeros, with a peak of 0, and its bit is set in the result.
  unsigned (*pack_values)(float* rows, int padded, int key, void* tile, float* peaks);
  void (*accumulate)(const PanelValues&);
};

// ---- Decode: a few rows against the cache itself ----
//
// Kernels get a list of just the visible keys, so they never touch a hidden cell. What a row
// gets does not depend on the rows beside it.

inline constexpr int kStreamKeys = 64;

// Walks over the next tile's bytes in address order while the current tile is being read.
struct Lookahead {
  uintptr_t at = 0;
  uintptr_t run_end = UINTPTR_MAX;  // where a gap begins
  int64_t gap = 0, run_stride = 0;
};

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
  Order float_order = kNaturalOrder;

  // Null if the format must go through to_floats. A float format needs a size that is a multiple
  // of `lanes`. A block format runs in int16, and `score` then returns a generous estimate of the
  // keys' Euclidean length.
  float (*score)(const StreamScores&) = nullptr;
  void (*accumulate)(const StreamValues&) = nullptr;
  Order score_order = kNaturalOrder;
  Order accumulate_order = kNaturalOrder;
};

// Processor features, as bits.
enum Feature : unsigned { kAvx2 = 1, kAvx512 = 2, kVnni = 4 };

struct Kernels {
  unsigned needs;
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
  PanelKernels panel_f32;
  void (*stream_softmax)(const StreamSoftmax&);

  // The rest is null where integers are no faster than f32.
  bool has_integers = false;
  PanelKernels panel_int16{};
  // Scales a row to kRowLength and returns the length that it had: never 0, but maybe not finite.
  float (*quantize_row)(const float* row, int padded, int16_t* out) = nullptr;
  // Writes int16 values, then sums per group, and returns the value of one step.
  float (*quantize_query)(const float* row, int padded, float* out) = nullptr;

  [[nodiscard]] constexpr int panel_rows() const { return 2 * lanes; }
  [[nodiscard]] constexpr const FormatKernels& of(const Format& format) const {
    return formats[index_of(format)];
  }
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512BwKernels;
extern const Kernels kAvx512Kernels;

}  // namespace kvattn::cpu
