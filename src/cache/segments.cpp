#include "cache/segments.h"

namespace kvattn::cache {
namespace {

// A block table counts distances between pages in these. Every page is aligned to one.
constexpr int64_t kTableUnit = 16;

}  // namespace

SegmentKeys keys_of(const History& history, Segment segment, int64_t due) {
  const Range first = history.sealed.first;
  if (segment == kFirst) return {first, first.begin};
  const int64_t sealed = std::max(history.sealed.end, due);
  const Range tokens = history.held().within(segment == kBeforeFirst ? Range{0, first.begin}
                                             : segment == kSealed    ? Range{first.end, sealed}
                                                                     : Range{sealed, INT64_MAX});
  return tokens.empty() ? SegmentKeys{}
                        : SegmentKeys{tokens, round_down(tokens.begin, kPageTokens)};
}

const PageLayout& layout_of(const Layer& layer, Segment segment) {
  return segment == kOpen ? layer.open : segment == kFirst ? layer.first : layer.sealed;
}

const Page& page_of(const History& history, Segment segment, int64_t token) {
  if (segment == kFirst) return *history.sealed.first_rows;
  const Slot& slot = history.slot_of(token);
  return segment == kOpen ? *slot.open : *slot.sealed;
}

void SegmentTable::add(const SegmentKeys& keys) {
  ++count_;
  longest_ = std::max(longest_, keys.length());
  shortest_ = std::min(shortest_, keys.length());
  last_base_ = std::max(last_base_, keys.base);
  hides_keys_ = hides_keys_ || keys.tokens.begin != keys.base;
}

std::byte* SegmentTable::origin() const {
  if (segment_ == kOpen) return layer_->open_origin();
  return (segment_ == kFirst ? layer_->first_pool : layer_->sealed_pool).origin();
}

int64_t SegmentTable::lay_out(int64_t first, const View& mask) {
  const auto take = [&](bool is_needed, int64_t entries) {
    const int64_t begin = std::exchange(first, first + (is_needed ? entries : 0));
    return Range{begin, first};
  };
  mask_entry_bytes_ = mask ? mask.format->block_bytes() : 0;
  table_ = take(true, count_ * width());
  lengths_ = take(shortest_ < longest_, count_);
  positions_ = take(longest_ > 0, count_);
  begins_ = take(hides_keys_, count_);
  mask_starts_ = take(mask && last_base_ != 0, count_);
  return first;
}

void SegmentTable::fill(std::span<int64_t> entries, int64_t row, const History& history,
                        int64_t position) const {
  const SegmentKeys keys = keys_of(history, segment_, 0);
  int64_t entry = table_.begin + row * width();
  for (int64_t token = keys.base; token < keys.tokens.end; token += kPageTokens)
    entries[entry++] = distance(origin(), page_of(history, segment_, token)) / kTableUnit;
  const auto set = [&](Range array, int64_t value) {
    if (!array.empty()) entries[array.begin + row] = value;
  };
  set(lengths_, keys.length());
  set(positions_, position - keys.base);
  set(begins_, keys.tokens.begin - keys.base);
  set(mask_starts_, keys.base * mask_entry_bytes_);
}

void SegmentTable::describe(Scratch& scratch, Problem& problem) const {
  const PageLayout& own = layout();
  const auto in_pages = [](View view) {
    view.batches = 2;  // or any other number: the table is sound
    view.batch_stride = kTableUnit;
    return view;
  };
  problem.k = in_pages(own.rows("k", own.keys, origin()));
  problem.v = in_pages(own.rows("v", own.values, origin()));
  for (const auto& [view, side] : {std::pair(&problem.k, &own.keys), {&problem.v, &own.values}}) {
    if (const PageOrder* order = own.order_of(*side, scratch.backend))
      view->head_stride *= order->block_tokens;
  }
  problem.keeps_rows = own.is_latent;
  if (&own == &layer_->sealed && own.statistics(nullptr)) {
    problem.key_means = in_pages(own.statistics(origin()));
    problem.key_means.token_stride = 0;
  }
  problem.keys = longest_;
  problem.pages = segment_ == kOpen    ? scratch.open_handles(*layer_)
                  : segment_ == kFirst ? layer_->first_pool.handles()
                                       : layer_->sealed_pool.handles();
  problem.has_sound_indices = true;
  const auto indices = [&](const char* name, Range entries) {
    return entries.empty() ? IndexView{} : scratch.indices.view(name, entries);
  };
  problem.block_table = indices("block_table", table_);
  problem.key_lengths = indices("key_lengths", lengths_);
  problem.query_positions = indices("query_positions", positions_);
  problem.key_begins = indices("key_begins", begins_);
  problem.mask_starts = indices("mask_starts", mask_starts_);
}

}  // namespace kvattn::cache
