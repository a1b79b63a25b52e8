#include "cache/observe.h"

#include "cache/seal.h"

namespace kvattn::cache {
namespace {

constexpr int64_t kMaskStepTokens = 4096;

class Observer {
 public:
  Observer(Cache& cache, const Batch& batch, const Problem& call, const RowLaunch& how)
      : cache_(cache), batch_(batch), layer_(batch.layer), call_(call), how_(how) {}

  [[nodiscard]] int64_t mask_entries() const {
    int64_t count = 0;
    for (int64_t i = 0; masks_tokens() && i < batch_.count; ++i)
      count += unobserved(i).size() * call_.mask.heads;
    return count;
  }

  void run() const {
    for (int64_t first = 0, end = 0; masks_tokens() && first < batch_.count; first = end) {
      // A GPU is asked once for neighbours that are alike, as those of a padded batch are.
      for (end = first + 1; end < batch_.count && continues_run(end);) ++end;
      find_padding({first, end});
    }
    for (int64_t i = 0; i < batch_.count; ++i) {
      if (batch_.tokens_of(i).empty()) continue;
      History& history = batch_.history(i);
      seal(cache_, layer_, history, queries_of(i).begin, how_);
      if (layer_.open.statistics(nullptr)) sample_queries(i);
      history.observed = std::max(history.observed, unobserved(i).end);
    }
  }

 private:
  // With row lists, a mask's columns are entries.
  [[nodiscard]] bool masks_tokens() const { return call_.mask && !call_.key_rows; }

  [[nodiscard]] Range queries_of(int64_t i) const {
    return Range{0, batch_.tokens_of(i).size()}.shifted(first_position(batch_, call_, i));
  }

  [[nodiscard]] Range unobserved(int64_t i) const {
    const History& history = batch_.history(i);
    if (queries_of(i).empty()) return {};
    return history.open().within({history.observed, queries_of(i).end});
  }

  [[nodiscard]] bool continues_run(int64_t i) const {
    return (call_.mask.batches == 1 || i % call_.mask.batches != 0) &&
           unobserved(i) == unobserved(i - 1) && queries_of(i) == queries_of(i - 1);
  }

  // A token before the first query goes by that query's row of the mask.
  void find_padding(Range sequences) const {
    const Range tokens = unobserved(sequences.begin);
    const int64_t position = queries_of(sequences.begin).begin;
    const View& mask = call_.mask;
    for (int64_t first = tokens.begin; first < tokens.end;) {
      const bool has_own_row = first >= position;
      const int64_t end =
          std::min({first + kMaskStepTokens, tokens.end, has_own_row ? tokens.end : position});
      View entries = mask;
      entries.data =
          mask.row({sequences.begin % mask.batches, 0, has_own_row ? first - position : 0}) +
          mask.format->row_bytes(first);
      entries.batches = std::min(sequences.size(), mask.batches);
      entries.tokens = end - first;
      entries.size = 1;
      entries.token_stride = mask.format->row_bytes(1) + (has_own_row ? mask.token_stride : 0);
      note_padding(sequences, {first, end}, entries);
      first = end;
    }
  }

  void note_padding(Range sequences, Range tokens, const View& entries) const {
    if (cache_.scratch().gpu != nullptr)
      return cache_.journal().add_padding(batch_, sequences, tokens, entries, how_.queue);
    const std::span<const float> all = cache_.scratch().fetch(entries, how_);
    for (int64_t i = 0; i < sequences.size(); ++i) {
      batch_.history(sequences.begin + i)
          .note_padding(tokens, &all[i % entries.batches * tokens.size() * entries.heads],
                        entries.heads);
    }
  }

  // The heads of a group take turns.
  void sample_queries(int64_t i) const {
    const int64_t group_size = call_.q.heads / layer_.heads;
    const Range tokens = unobserved(i).within(queries_of(i));
    for (int64_t begin = tokens.begin, end = 0; begin < tokens.end; begin = end) {
      end = std::min(round_down(begin, kPageTokens) + kPageTokens, tokens.end);
      Slot& slot = batch_.history(i).slot_of(begin);
      if (slot.open.is_shared()) {
        layer_.make_room(layer_.open_pool, 1, cache_.capacity());
        PageRef own = layer_.open_pool.take();
        std::copy_n(slot.open->address, layer_.open.bytes, own->address);
        slot.open = std::move(own);
      }
      slot.open->sealed.reset();
      for (int64_t token = begin; token < std::min(begin + group_size, end); ++token) {
        View from = call_.q;
        from.data = from.row({batch_.batch_of(i), token % group_size,
                              batch_.tokens_of(i).begin + token - queries_of(i).begin});
        from.head_stride *= layer_.heads == 1 ? 0 : group_size;
        from.batches = 1;
        from.heads = layer_.heads;
        View to = layer_.open.statistics(slot.open->address);
        to.data = to.row({0, 0, token % kPageTokens});
        from.tokens = to.tokens = ceil_div(end - token, group_size);
        for (View* view : {&from, &to}) view->token_stride *= view->tokens == 1 ? 0 : group_size;
        cache_.scratch().backend.encode(from, to, {});
      }
      for (int64_t cell = begin % kPageTokens; cell <= (end - 1) % kPageTokens; ++cell)
        slot.has_query[cell] = !slot.padding[cell];
    }
  }

  Cache& cache_;
  const Batch& batch_;
  Layer& layer_;
  const Problem& call_;
  const RowLaunch& how_;
};

}  // namespace

void observe(Cache& cache, const Batch& batch, const Problem& call, const RowLaunch& how) {
  if (batch.layer.seals) Observer(cache, batch, call, how).run();
}

int64_t observed_mask_entries(Cache& cache, const Batch& batch, const Problem& call) {
  return batch.layer.seals ? Observer(cache, batch, call, {}).mask_entries() : 0;
}

}  // namespace kvattn::cache
