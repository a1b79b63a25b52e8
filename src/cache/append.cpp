// New rows go to cells that no sequence sees yet, and count only once all have been stored. On the
// host, values are checked before anything else happens, so a failed append has nothing to undo. A
// GPU checks them when it gets to them; see journal.h.
#include "cache/append.h"

#include "cache/seal.h"
#include "core/error.h"

namespace kvattn::cache {
namespace {

// The pages that a sequence needs anew. One that it shares, and has yet to fill, is replaced.
Range fresh_pages(const History& history, int64_t tokens) {
  if (tokens == 0) return {};
  const bool has_room = history.length % kPageTokens != 0 && history.slots.back().open &&
                        !history.slots.back().open.is_shared();
  return {history.length / kPageTokens + (has_room ? 1 : 0),
          ceil_div(history.length + tokens, kPageTokens)};
}

class Append {
 public:
  Append(Cache& cache, const Batch& batch, const View& keys, const View& values,
         const RowLaunch& how)
      : cache_(cache),
        batch_(batch),
        layer_(batch.layer),
        scratch_(cache.scratch()),
        keys_(keys),
        values_(values),
        how_(how) {}
  Append(const Append&) = delete;
  Append& operator=(const Append&) = delete;
  ~Append() {
    scratch_.pages.clear();
    if (scratch_.is_recording) return;  // freeing would wait
    layer_.open_pool.shrink(pages_to_keep_);
    layer_.prompt_pool.shrink(0);
  }

  void run() {
    check_sequences();
    if (scratch_.gpu == nullptr) check_values();
    take_pages();
    scratch_.indices.upload(how_.queue);
    const std::array both{storing(keys_, layer_.open.keys, 0),
                          storing(values_, layer_.open.values, 1)};
    const auto sides = std::span(both).first(layer_.open.stored_sides());
    cache_.journal().add_append(batch_, sides, how_.queue);
    how_.refusal = cache_.journal().refusal();
    scratch_.backend.store(sides, scratch_.open_handles(layer_), how_);
    commit();
  }

  void run_as_trial() {
    check_sequences();
    take_pages();
    commit();
  }

 private:
  void check_sequences() const {
    scratch_.sequences.clear();
    for (int64_t i = 0; i < batch_.count; ++i) {
      scratch_.sequences.push_back(batch_.sequence(i));
      const int64_t length = batch_.history(i).length;
      if (length + batch_.tokens_of(i).size() <= cache_.capacity()) continue;
      fail(KVA_CACHE_FULL, "sequence ", batch_.sequence(i), " of layer ", batch_.layer_number,
           " is at position ", length, ", so ", batch_.tokens_of(i).size(),
           " more tokens would pass the capacity of ", cache_.capacity());
    }
    std::ranges::sort(scratch_.sequences);
    if (const auto twice = std::ranges::adjacent_find(scratch_.sequences);
        twice != scratch_.sequences.end())
      fail(KVA_INVALID_ARGUMENT, "sequences names ", *twice, " twice; an append takes each once");
  }

  void check_values() const {
    const Screening keys(layer_, true);
    const Screening values(layer_, false);
    const std::array both{keys.fit(tokens_of(keys_, batch_.tokens)),
                          values.fit(tokens_of(values_, batch_.tokens))};
    if (scratch_.backend.are_within_bounds(std::span(both).first(layer_.open.stored_sides()), how_))
      return;
    for (int64_t i = 0; i < batch_.count; ++i) {
      check_rows(keys_, keys, i);
      if (values_) check_rows(values_, values, i);
    }
  }

  void check_rows(const View& rows, const Screening& screening, int64_t i) const {
    const Range tokens = batch_.tokens_of(i);
    for (int64_t first = tokens.begin; first < tokens.end; first += kPageTokens) {
      View part = tokens_of(rows, tokens.within({first, first + kPageTokens}));
      part.data = part.row({batch_.batch_of(i), 0, 0});
      part.batches = 1;
      const std::span<const float> all = scratch_.fetch(part, how_);
      for_each_row(part, [&](const RowIndex& at) {
        const int64_t token = first + at.token;
        screening.check_row(all.subspan((at.token * part.heads + at.head) * part.size, part.size),
                            {{batch_.batch_of(i), at.head, token},
                             batch_.history(i).length + token - tokens.begin,
                             batch_.sequence(i),
                             batch_.layer_number});
      });
    }
  }

  [[nodiscard]] Range fresh_pages_of(int64_t i) const {
    return fresh_pages(batch_.history(i), batch_.tokens_of(i).size());
  }

  // Those that will be due for sealing as soon as they are filled.
  [[nodiscard]] Range prompt_pages_of(int64_t i) const {
    const int64_t last = batch_.history(i).length + batch_.tokens_of(i).size() - 1;
    const Range fresh = fresh_pages_of(i);
    return {fresh.begin, std::clamp(layer_.due_for(last) / kPageTokens, fresh.begin, fresh.end)};
  }

  void make_room() const {
    for (int64_t i = 0; i < batch_.count; ++i) {
      if (!batch_.tokens_of(i).empty()) seal(cache_, batch_.sequence(i), how_);
    }
    cache_.journal().make_room_for_append(layer_);
    int64_t all = 0;
    int64_t of_prompts = 0;
    for (int64_t i = 0; i < batch_.count; ++i) {
      const int64_t count = fresh_pages_of(i).size();
      std::vector<Slot>& slots = batch_.history(i).slots;
      if (slots.size() + count > slots.capacity()) slots.reserve(2 * slots.size() + count);
      all += count;
      of_prompts += prompt_pages_of(i).size();
    }
    if (layer_.open_pool.spare() < all - of_prompts || layer_.prompt_pool.spare() < of_prompts)
      scratch_.require_no_recording("a page for these tokens");
    layer_.make_room(layer_.open_pool, all - of_prompts, cache_.capacity());
    layer_.prompt_pool.make_room(of_prompts, 0);
    scratch_.pages.reserve(all);
  }

  // Also lists the place of every token: those in K, and then those in V.
  void take_pages() const {
    make_room();
    scratch_.page_counts.clear();
    const std::span<int64_t> places = scratch_.indices.resize(2 * place_count());
    const std::byte* origin = layer_.open_origin();
    for (int64_t i = 0, place = 0; i < batch_.count; ++i) {
      const History& history = batch_.history(i);
      const Range fresh = fresh_pages_of(i);
      const Range of_prompt = prompt_pages_of(i);
      scratch_.page_counts.push_back(fresh.size());
      const bool has_open = !history.slots.empty() && history.slots.back().open;
      Page* page = has_open ? &*history.slots.back().open : nullptr;
      for (int64_t position = history.length;
           position < history.length + batch_.tokens_of(i).size(); ++position, ++place) {
        const int64_t number = position / kPageTokens;
        const int64_t cell = position % kPageTokens;
        if (cell == 0 || (position == history.length && number == fresh.begin))
          page = take_page(number < of_prompt.end, cell == 0 ? nullptr : page);
        page->sealed.reset();  // NOLINT(clang-analyzer-core.CallAndMessage): see fresh_pages
        const int64_t start = distance(origin, *page);
        places[place] = start + cell * layer_.heads * layer_.open.keys.row_bytes();
        places[place_count() + place] =
            start + cell * layer_.heads * layer_.open.values.row_bytes();
      }
    }
  }

  Page* take_page(bool is_of_prompt, const Page* original) const {
    Page& page =
        *scratch_.pages.emplace_back((is_of_prompt ? layer_.prompt_pool : layer_.open_pool).take());
    if (original == nullptr) return &page;
    // A recording may never be run, and the sequence would then have lost the page's tokens.
    scratch_.require_no_recording("its own copy of a shared page");
    scratch_.backend.device().enqueue_copy(original->buffer, page.buffer, layer_.open.bytes,
                                           how_.queue);
    scratch_.has_queued_work = true;
    return &page;
  }

  [[nodiscard]] int64_t place_count() const { return keys_.batches * batch_.tokens.size(); }

  [[nodiscard]] Storing storing(const View& rows, const Side& side, int64_t number) const {
    View cells = layer_.open.rows(rows.name, side, layer_.open_origin());
    cells.token_stride = 0;
    return {tokens_of(rows, batch_.tokens), side.transform(), cells,
            scratch_.indices.view("places", piece(number, place_count(), 2 * place_count()))};
  }

  void commit() noexcept {
    auto fresh = scratch_.pages.begin();
    for (int64_t i = 0; i < batch_.count; ++i) {
      History& history = batch_.history(i);
      const int64_t before = history.length;
      if (batch_.tokens_of(i).empty()) continue;
      history.length += batch_.tokens_of(i).size();
      history.slots.resize(ceil_div(history.length, kPageTokens) - history.dropped);
      for (Slot& slot : std::span(history.slots).last(scratch_.page_counts[i]))
        slot.open = std::move(*fresh++);
      // A recording that is run again must find the pages that it has read.
      if (!scratch_.is_recording) layer_.drop_before(history, before);
    }
    if (scratch_.is_recording) return;
    // A ring keeps enough for more appends like this one, and exact tokens a page to go on to.
    const auto busy = [](const Pool& pool, int64_t spare) {
      return pool.used() + pool.used() / Pool::kGrowthDivisor + spare;
    };
    const int64_t ring_spare = 2 * (std::ssize(scratch_.pages) + batch_.count);
    const bool is_ring = layer_.description.window != 0;
    if (is_ring) layer_.sealed_pool.shrink(busy(layer_.sealed_pool, ring_spare));
    pages_to_keep_ = layer_.seals ? busy(layer_.open_pool, batch_.count)
                     : is_ring    ? busy(layer_.open_pool, ring_spare)
                                  : layer_.open_pool.size();
  }

  Cache& cache_;
  const Batch& batch_;
  Layer& layer_;
  Scratch& scratch_;
  const View& keys_;
  const View& values_;  // absent for a latent layer
  RowLaunch how_;
  int64_t pages_to_keep_ = layer_.open_pool.size();
};

}  // namespace

void append(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
            const kva_tensor* values, const RowLaunch& how) {
  const Handles handles = cache.scratch().backend.handles();
  const View k = view_of("keys", keys, handles);
  const View v = values == nullptr ? View{} : view_of("values", *values, handles);
  const Batch chosen = cache.batch(batch, k);
  if (chosen.layer.open.is_latent) {
    require(!v, "values is given, but layer ", batch.layer,
            " is latent: its V is the start of its K, so it takes only keys");
  } else {
    require(values != nullptr, "values is null, but layer ", batch.layer,
            " is not latent, so it takes both keys and values");
  }
  require_float(k);
  require_float(v);
  require_shape(k, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.open.keys.size});
  require_shape(v, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.open.values.size});
  if (k.batches * chosen.tokens.size() == 0) return;
  Scratch& scratch = cache.scratch();
  if (scratch.gpu != nullptr) {
    scratch.backend.require_usable(k);
    if (v) scratch.backend.require_usable(v);
  }
  scratch.has_queued_work |= !scratch.is_recording;
  Append(cache, chosen, k, v, how).run();
  // The host may write to its own memory as soon as the call returns.
  const bool reads_host =
      keys.data.memory == KVA_MEMORY_HOST || (v && values->data.memory == KVA_MEMORY_HOST);
  if (reads_host && !scratch.is_recording) cache.journal().settle();
}

TrialAppend::TrialAppend(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
                         const RowLaunch& how) {
  const View k = view_of("keys", keys, cache.scratch().backend.handles(false));
  const Batch chosen = cache.batch(batch, k);
  require_float(k);
  require_shape(k, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.open.keys.size});
  for (int64_t i = 0; i < chosen.count; ++i)
    lengths_.emplace(&chosen.history(i), chosen.history(i).length);
  if (k.batches * chosen.tokens.size() != 0) Append(cache, chosen, k, k, how).run_as_trial();
}

TrialAppend::~TrialAppend() {
  for (const auto& [history, length] : lengths_) history->truncate(length);
}

int64_t TrialAppend::stored(const History& history) const {
  const auto found = lengths_.find(&history);
  return found == lengths_.end() ? history.length : found->second;
}

}  // namespace kvattn::cache
