// New rows go to cells that no sequence sees yet, and count only once all have been encoded. So a
// refused append has nothing to undo.
#include "cache/append.h"

#include "cache/key_mean.h"
#include "core/error.h"
#include "core/float_mode.h"

namespace kvattn::cache {
namespace {

// Spare pages are at most this share of a pool, and its slabs are few.
constexpr int64_t kGrowthDivisor = 8;
// A long prompt fills a ring with pages that it soon gives back, which it can only do by the slab.
constexpr int64_t kMostSlabsPerAppend = 16;

// The pages that a sequence needs anew. One that it shares, and has yet to fill, is replaced.
Range fresh_pages(const History& history, int64_t tokens) {
  if (tokens == 0) return {};
  const bool has_room = history.length % kPageTokens != 0 && history.pages.back()->owners == 1;
  return {history.length / kPageTokens + (has_room ? 1 : 0),
          ceil_div(history.length + tokens, kPageTokens)};
}

class Append {
 public:
  Append(Cache& cache, const Batch& batch, const View& keys, const View& values,
         const RowLaunch& how)
      : batch_(batch),
        layer_(batch.layer),
        scratch_(cache.scratch()),
        keys_(keys),
        values_(values),
        how_(how),
        capacity_(cache.capacity()) {
    scratch_.pages.clear();
  }
  Append(const Append&) = delete;
  Append& operator=(const Append&) = delete;
  ~Append() {
    for (Page* page : scratch_.pages) layer_.pool.release(page);
    layer_.pool.shrink(pages_to_keep_);
  }

  void run() {
    check_sequences();
    if (layer_.wants_mean && layer_.pool.used() == 0)
      choose_key_mean(batch_, keys_, scratch_, how_);
    take_pages();
    const std::array both{storing(keys_, layer_.keys, 0), storing(values_, layer_.values, 1)};
    if (!scratch_.backend.store(both, layer_.pool.handles(), how_)) explain_refusal();
    commit();
  }

 private:
  void check_sequences() const {
    scratch_.sequences.clear();
    for (int64_t i = 0; i < batch_.count; ++i) {
      scratch_.sequences.push_back(batch_.sequence(i));
      const int64_t length = batch_.history(i).length;
      if (length + batch_.tokens_of(i).size() <= capacity_) continue;
      fail(KVA_CACHE_FULL, "sequence ", batch_.sequence(i), " of layer ", batch_.layer_number,
           " is at position ", length, ", so ", batch_.tokens_of(i).size(),
           " more tokens would pass the capacity of ", capacity_);
    }
    std::ranges::sort(scratch_.sequences);
    if (const auto twice = std::ranges::adjacent_find(scratch_.sequences);
        twice != scratch_.sequences.end())
      fail(KVA_INVALID_ARGUMENT, "sequences names ", *twice, " twice; an append takes each once");
  }

  void grow_pool(int64_t needed) const {
    Pool& pool = layer_.pool;
    const int64_t least = pool.used() + needed;
    if (least <= pool.size()) return;
    const int64_t full = std::ssize(layer_.histories) * layer_.pages_for(capacity_);
    const int64_t wanted = std::min(pool.size() + pool.size() / kGrowthDivisor, full);
    const int64_t slab = layer_.window == 0
                             ? INT64_MAX
                             : std::max({layer_.pages_for(capacity_), needed / kMostSlabsPerAppend,
                                         pool.size() / kGrowthDivisor});
    try {
      pool.grow(std::max(least, wanted), slab);
    } catch (const Error& error) {
      if (error.status != KVA_OUT_OF_MEMORY || least >= wanted) throw;
      pool.grow(least, slab);
    }
  }

  // Also lists the place of every token: those in K, and then those in V.
  void take_pages() {
    int64_t needed = 0;
    for (int64_t i = 0; i < batch_.count; ++i) {
      const int64_t count = fresh_pages(batch_.history(i), batch_.tokens_of(i).size()).size();
      std::vector<Page*>& pages = batch_.history(i).pages;
      if (pages.size() + count > pages.capacity()) pages.reserve(2 * pages.size() + count);
      needed += count;
    }
    grow_pool(needed);
    scratch_.pages.reserve(needed);
    scratch_.page_counts.clear();

    const std::span<int64_t> places = scratch_.indices.resize(2 * place_count());
    for (int64_t i = 0, place = 0; i < batch_.count; ++i) {
      const History& history = batch_.history(i);
      const Range fresh = fresh_pages(history, batch_.tokens_of(i).size());
      scratch_.page_counts.push_back(fresh.size());
      const Page* page = history.pages.empty() ? nullptr : history.pages.back();
      for (int64_t position = history.length;
           position < history.length + batch_.tokens_of(i).size(); ++position, ++place) {
        const int64_t cell = position % kPageTokens;
        if (cell == 0 || (position == history.length && position / kPageTokens == fresh.begin))
          page = take_page(cell == 0 ? nullptr : page);
        const int64_t distance = layer_.pool.distance_to(*page);
        places[place] = distance + cell * layer_.heads * layer_.keys.row_bytes();
        places[place_count() + place] = distance + cell * layer_.heads * layer_.values.row_bytes();
      }
    }
    scratch_.indices.upload(how_.queue);
  }

  const Page* take_page(const Page* original) {
    const Page* page = scratch_.pages.emplace_back(layer_.pool.take());
    if (original != nullptr)
      scratch_.backend.device().copy(original->buffer, page->buffer, layer_.pool.page_bytes(),
                                     how_.queue);
    return page;
  }

  [[nodiscard]] int64_t place_count() const { return keys_.batches * batch_.tokens.size(); }

  // A turbo format's encoder does its own rotation.
  [[nodiscard]] Transform transform_of(const Side& side) const {
    return {&side == &layer_.keys && !layer_.mean.empty() ? layer_.mean_view() : View{},
            side.format->encoding == Encoding::rotated ? 0 : side.rotation};
  }

  [[nodiscard]] Storing storing(const View& rows, const Side& side, int64_t number) const {
    View cells = layer_.page_view(rows.name, side);
    cells.token_stride = 0;
    return {tokens_of(rows, batch_.tokens), transform_of(side), cells,
            scratch_.indices.view("places", piece(number, place_count(), 2 * place_count()))};
  }

  // A rotation spreads a fault over its row, so the blame goes to the row's greatest given value.
  void find_fault(const View& rows, const Side& side, int64_t i) const {
    Transform transform = transform_of(side);
    transform.centre.data = reinterpret_cast<std::byte*>(layer_.mean.data());
    std::vector<float> stored(side.padded);
    const Range tokens = batch_.tokens_of(i);
    scratch_.inspect(
        rows, batch_.batch_of(i), tokens, how_,
        [&](const RowIndex& at, std::span<const float> row) {
          std::ranges::copy(row, stored.begin());
          transform.apply(at.head, {0, side.padded}, side.size, stored.data());
          if (stays_finite(*side.format, stored.data(), side.padded)) return;
          const auto worst = std::ranges::max_element(row, {}, magnitude_rank);
          fail(KVA_INVALID_ARGUMENT, rows.name, " holds ", *worst, " at batch ", at.batch,
               ", head ", at.head, ", token ", at.token, ", index ", worst - row.begin(),
               " (position ", batch_.history(i).length + at.token - tokens.begin, " of sequence ",
               batch_.sequence(i), " in layer ", batch_.layer_number, "); ", side.format->name,
               " needs finite values",
               side.format->is_float() ? " within its range" : " whose block scale fits f16");
        });
  }

  [[noreturn]] void explain_refusal() const {
    const FloatMode mode(Subnormals::keep);
    for (int64_t i = 0; i < batch_.count; ++i) {
      find_fault(keys_, layer_.keys, i);
      find_fault(values_, layer_.values, i);
    }
    fail(KVA_INVALID_ARGUMENT, "keys or values changed while they were being appended");
  }

  void commit() noexcept {
    auto fresh = scratch_.pages.begin();
    for (int64_t i = 0; i < batch_.count; ++i) {
      History& history = batch_.history(i);
      const int64_t before = history.length;
      const int64_t after = before + batch_.tokens_of(i).size();
      if (after == before) continue;
      const int64_t count = scratch_.page_counts[i];
      if (history.dropped + std::ssize(history.pages) + count > ceil_div(after, kPageTokens)) {
        layer_.pool.release(history.pages.back());  // the shared one
        history.pages.pop_back();
      }
      history.pages.insert(history.pages.end(), fresh, fresh + count);
      fresh += count;
      history.length = after;
      layer_.drop_before(history, before);
    }
    // A ring keeps enough for more appends like this one.
    const int64_t used = layer_.pool.used();
    const int64_t busy =
        used + used / kGrowthDivisor + 2 * (std::ssize(scratch_.pages) + batch_.count);
    pages_to_keep_ =
        layer_.window == 0 ? layer_.pool.size() : std::max(busy, layer_.reserved_pages);
    scratch_.pages.clear();
  }

  const Batch& batch_;
  Layer& layer_;
  Scratch& scratch_;
  const View& keys_;
  const View& values_;
  RowLaunch how_;
  int64_t capacity_;
  int64_t pages_to_keep_ = layer_.pool.size();
};

}  // namespace

void append(Cache& cache, const kva_cache_batch& batch, const kva_tensor& keys,
            const kva_tensor& values, const RowLaunch& how) {
  const Handles handles = cache.scratch().backend.handles();
  const View k = view_of("keys", keys, handles);
  const View v = view_of("values", values, handles);
  const Batch chosen = cache.batch(batch, k);
  require_float(k);
  require_float(v);
  require_shape(k, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.keys.size});
  require_shape(v, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.values.size});
  if (k.batches * chosen.tokens.size() != 0) Append(cache, chosen, k, v, how).run();
}

}  // namespace kvattn::cache
