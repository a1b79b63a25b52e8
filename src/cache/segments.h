// A sequence's keys fall into segments, each in one kind of page. Attention takes a segment of many
// sequences in one paged call.
#pragma once

#include "cache/scratch.h"

namespace kvattn::cache {

// Sealed pages come before the first tokens only if the sequence opens with padding.
enum Segment : uint8_t { kBeforeFirst, kFirst, kSealed, kOpen, kSegmentCount };

// The tokens of a segment, and the token that is key 0 of its call.
struct SegmentKeys {
  Range tokens;
  int64_t base;

  [[nodiscard]] int64_t length() const { return tokens.end - base; }
};
// As they are once the tokens up to `due` are sealed.
SegmentKeys keys_of(const History& history, Segment segment, int64_t due);

const PageLayout& layout_of(const Layer& layer, Segment segment);
const Page& page_of(const History& history, Segment segment, int64_t token);

// The index arrays of one segment's call, for some sequences.
class SegmentTable {
 public:
  SegmentTable(const Layer& layer, Segment segment) : layer_(&layer), segment_(segment) {}

  void add(const SegmentKeys& keys);
  [[nodiscard]] int64_t longest() const { return longest_; }
  // GPUs may read every sequence's row of a mask as far as the longest one's.
  [[nodiscard]] int64_t mask_reach() const { return last_base_ + longest_; }
  [[nodiscard]] const PageLayout& layout() const { return layout_of(*layer_, segment_); }

  // Places the arrays from entry `first` on, and returns where they end.
  int64_t lay_out(int64_t first, const View& mask);
  // `entries` are all zero. `position` is that of the sequence's first query.
  void fill(std::span<int64_t> entries, int64_t row, const History& history,
            int64_t position) const;
  // Sets K, V and all that leads to them.
  void describe(Scratch& scratch, Problem& problem) const;

 private:
  [[nodiscard]] std::byte* origin() const;
  [[nodiscard]] int64_t width() const { return ceil_div(longest_, layout().tokens); }

  const Layer* layer_;
  Segment segment_;
  int64_t count_ = 0, longest_ = 0, shortest_ = INT64_MAX, last_base_ = 0, mask_entry_bytes_ = 0;
  bool hides_keys_ = false;
  Range table_, lengths_, positions_, begins_, mask_starts_;  // empty if not needed
};

}  // namespace kvattn::cache
