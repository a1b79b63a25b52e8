#include "cache/seal.h"

namespace kvattn::cache {

// Sequences that share an open page and what came before it go on sharing once it is sealed.
struct SealedPage {
  SealedPart before;
  Slot source;  // without the open page, which holds this
  bool may_have_first;
  SealedPart after;
  PageRef page;
};

namespace {

// Makes the first open page of a history into a sealed one, and leaves the history as it is.
class PageSealing {
 public:
  PageSealing(Cache& cache, Layer& layer, const History& history, const RowLaunch& how)
      : scratch_(cache.scratch()),
        layer_(layer),
        how_(how),
        capacity_(cache.capacity()),
        slot_(history.slot_of(history.sealed.end)),
        start_(round_down(history.sealed.end, kPageTokens)),
        result_{history.sealed,
                {slot_.sealed, {}, slot_.padding, slot_.has_query},
                history.dropped == 0 && layer.exact_tokens > 0,
                history.sealed} {}

  // So many pages are due, with this one.
  SealedPage run(int64_t due) && {
    const SealedPage* known = slot_.open->sealed.get();
    if (known != nullptr && known->before == result_.before && known->source == result_.source &&
        known->may_have_first == result_.may_have_first)
      return *known;
    result_.page = take(layer_.sealed_pool, due);
    scratch_.exact.look_at(layer_.open, *slot_.open, how_.queue);
    keep_first_tokens();
    encode();
    result_.after.end = start_ + kPageTokens;
    if (slot_.open.is_shared()) slot_.open->sealed = std::make_shared<SealedPage>(result_);
    return std::move(result_);
  }

 private:
  PageRef take(Pool& pool, int64_t soon_needed = 1) const {
    if (pool.used() == pool.size()) layer_.make_room(pool, soon_needed, capacity_);
    return pool.take();
  }

  void keep_first_tokens() {
    const int64_t end = start_ + kPageTokens;
    Range first = result_.before.first;
    int64_t next = result_.before.end;
    if (first.empty()) {
      while (next < end && slot_.padding[next - start_]) ++next;
      first = {next, next};
    }
    const Range added{next, std::min(first.begin + kFirstTokens, end)};
    if (!result_.may_have_first || first.end != next || added.empty()) return;

    HostPage& rows = scratch_.encoded;
    if (first.empty()) {
      rows.clear(layer_.first);
    } else {
      rows.fetch(layer_.first, *result_.before.first_rows, how_.queue);
    }
    const std::array sides{std::pair(scratch_.exact.keys(), rows.keys()),
                           std::pair(scratch_.exact.values(), rows.values())};
    for (const auto& [from, to] : std::span(sides).first(layer_.first.stored_sides())) {
      std::copy_n(from.row({0, 0, added.begin - start_}), added.size() * from.token_stride,
                  to.row({0, 0, first.size()}));
    }
    result_.after.first = {first.begin, added.end};
    result_.after.first_rows = take(layer_.first_pool);
    rows.write_to(*result_.after.first_rows, how_.queue);
  }

  void encode() {
    const HostPage& exact = scratch_.exact;
    HostPage& encoded = scratch_.encoded;
    if (slot_.sealed) {
      encoded.fetch(layer_.sealed, *slot_.sealed, how_.queue);
    } else {
      encoded.clear(layer_.sealed);
    }
    Sealing page{.keys = {exact.keys(), encoded.keys(), layer_.sealed.keys.rotation},
                 .values = {exact.values(), encoded.values(), layer_.sealed.values.rotation},
                 .kept = result_.before.end - start_,
                 .means = encoded.statistics(),
                 .counted = ~slot_.padding,
                 .queries = exact.statistics(),
                 .has_query = slot_.has_query};
    if (layer_.sealed.is_latent) page.values = {};
    const Range first = cells_of(result_.after.first, start_);
    for (int64_t cell = first.begin; cell < first.end; ++cell) page.counted.reset(cell);
    if (const PageRef& earlier = result_.before.moments; earlier || slot_.has_query.any()) {
      if (earlier) page.earlier_moments = reinterpret_cast<const float*>(earlier->address);
      result_.after.moments = take(layer_.moment_pool);
      page.moments = reinterpret_cast<float*>(result_.after.moments->address);
    }
    scratch_.host.sealer.seal(page, scratch_.host.threads, scratch_.sealing, how_.cancellation);
    encoded.write_to(*result_.page, how_.queue);
  }

  Scratch& scratch_;
  Layer& layer_;
  const RowLaunch& how_;
  int64_t capacity_;
  const Slot& slot_;
  int64_t start_;
  SealedPage result_;
};

}  // namespace

void seal(Cache& cache, Layer& layer, History& history, int64_t position, const RowLaunch& how) {
  const int64_t due = layer.due_for(std::min(position, history.length - 1));
  if (history.sealed.end >= due || cache.scratch().is_recording) return;
  cache.journal().settle();
  while (history.sealed.end < due) {
    SealedPage result = PageSealing(cache, layer, history, how)
                            .run(ceil_div(due - history.sealed.end, kPageTokens));
    history.slot_of(history.sealed.end) = {.sealed = std::move(result.page)};
    history.sealed = std::move(result.after);
    if (history.sealed.end == due) layer.prompt_pool.shrink(0);
  }
}

void seal(Cache& cache, int64_t sequence, const RowLaunch& how) {
  for (Layer& layer : cache.layers()) seal(cache, layer, layer.histories[sequence], INT64_MAX, how);
}

}  // namespace kvattn::cache
