// Values are checked before anything else happens. New rows go to cells that no sequence sees yet,
// and count only once all have been stored. So a failed append has nothing to undo.
#include "cache/append.h"

#include "cache/seal.h"
#include "core/error.h"
#include "core/float_mode.h"
#include "formats/codec.h"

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

// Rows below this are fit for the cache. Others need a closer look.
Bounded bounded(const View& rows, const Side& side) {
  return {rows, side.format->is_float() ? overflow_bits(*side.format)
                                        : std::bit_cast<uint32_t>(kAlwaysSealable)};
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
    layer_.open_pool.shrink(pages_to_keep_);
    layer_.prompt_pool.shrink(0);
  }

  void run() {
    check_sequences();
    check_values();
    for (int64_t i = 0; i < batch_.count; ++i) {
      if (!batch_.tokens_of(i).empty()) seal(cache_, batch_.sequence(i), how_);
    }
    take_pages();
    const std::array both{storing(keys_, layer_.open.keys, 0),
                          storing(values_, layer_.open.values, 1)};
    scratch_.backend.store(both, scratch_.open_handles(layer_), how_);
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
    const std::array both{bounded(tokens_of(keys_, batch_.tokens), layer_.sealed.keys),
                          bounded(tokens_of(values_, batch_.tokens), layer_.sealed.values)};
    if (scratch_.backend.are_within_bounds(both, how_)) return;
    const FloatMode mode(Subnormals::keep);
    for (int64_t i = 0; i < batch_.count; ++i) {
      find_fault(keys_, layer_.open.keys, layer_.sealed.keys, i);
      find_fault(values_, layer_.open.values, layer_.sealed.values, i);
    }
  }

  // A turbo format's encoder does its own rotation.
  static Transform transform_of(const Side& side) {
    return {side.format->encoding == Encoding::rotated ? 0 : side.rotation};
  }

  // Null if the row can be stored now, and sealed later. It is padded.
  static const char* obstacle(std::span<float> row, const Side& open, const Side& sealed) {
    if (open.format != sealed.format) {
      if (!stays_finite(*open.format, row.data(), open.size))
        return " within the range of f16, in which it holds exact tokens";
      for (float& value : row) value = from_f16(to_f16(value));
    }
    transform_of(sealed).apply({0, sealed.padded}, sealed.size, row.data());
    if (stays_finite(*sealed.format, row.data(), sealed.padded)) return nullptr;
    return sealed.format->is_float() ? " within its range" : " whose block scale fits f16";
  }

  // A rotation spreads a fault over its row, so the blame goes to the row's greatest given value.
  void find_fault(const View& rows, const Side& open, const Side& sealed, int64_t i) const {
    std::vector<float> stored(sealed.padded);
    const Range tokens = batch_.tokens_of(i);
    for (int64_t first = tokens.begin; first < tokens.end; first += kPageTokens) {
      View part = tokens_of(rows, tokens.within({first, first + kPageTokens}));
      part.data = part.row({batch_.batch_of(i), 0, 0});
      part.batches = 1;
      const std::span<const float> all = scratch_.fetch(part, how_);
      for_each_row(part, [&](const RowIndex& at) {
        const auto row = all.subspan((at.token * part.heads + at.head) * part.size, part.size);
        std::ranges::copy(row, stored.begin());
        const char* rule = obstacle(stored, open, sealed);
        if (rule == nullptr) return;
        const auto worst = std::ranges::max_element(row, {}, magnitude_rank);
        fail(KVA_INVALID_ARGUMENT, rows.name, " holds ", *worst, " at batch ", batch_.batch_of(i),
             ", head ", at.head, ", token ", first + at.token, ", index ", worst - row.begin(),
             " (position ", batch_.history(i).length + first + at.token - tokens.begin,
             " of sequence ", batch_.sequence(i), " in layer ", batch_.layer_number, "); ",
             sealed.format->name, " needs finite values", rule);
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
    int64_t all = 0;
    int64_t of_prompts = 0;
    for (int64_t i = 0; i < batch_.count; ++i) {
      const int64_t count = fresh_pages_of(i).size();
      std::vector<Slot>& slots = batch_.history(i).slots;
      if (slots.size() + count > slots.capacity()) slots.reserve(2 * slots.size() + count);
      all += count;
      of_prompts += prompt_pages_of(i).size();
    }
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
    scratch_.indices.upload(how_.queue);
  }

  Page* take_page(bool is_of_prompt, const Page* original) const {
    Page& page =
        *scratch_.pages.emplace_back((is_of_prompt ? layer_.prompt_pool : layer_.open_pool).take());
    if (original != nullptr)
      scratch_.backend.device().copy(original->buffer, page.buffer, layer_.open.bytes, how_.queue);
    return &page;
  }

  [[nodiscard]] int64_t place_count() const { return keys_.batches * batch_.tokens.size(); }

  [[nodiscard]] Storing storing(const View& rows, const Side& side, int64_t number) const {
    View cells = layer_.open.rows(rows.name, side, layer_.open_origin());
    cells.token_stride = 0;
    return {tokens_of(rows, batch_.tokens), transform_of(side), cells,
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
      layer_.drop_before(history, before);
    }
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
  const View& values_;
  RowLaunch how_;
  int64_t pages_to_keep_ = layer_.open_pool.size();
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
  require_shape(k, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.open.keys.size});
  require_shape(v, {k.batches, chosen.layer.heads, k.tokens, chosen.layer.open.values.size});
  if (k.batches * chosen.tokens.size() != 0) Append(cache, chosen, k, v, how).run();
}

}  // namespace kvattn::cache
