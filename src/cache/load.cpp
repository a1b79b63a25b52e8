// Nothing is allocated for what a file only announces: a page is taken once its bytes have arrived
// and passed their checksum.
#include "cache/saved.h"

namespace kvattn::cache {
namespace {

class LayerReader {
 public:
  LayerReader(Cache& cache, Layer& layer, RecordReader& records, void* queue)
      : layer_(layer),
        records_(records),
        page_(cache.scratch().encoded),
        queue_(queue),
        capacity_(cache.capacity()) {}

  History read() {
    History history;
    SealedPart& sealed = history.sealed;
    for (int64_t* number : {&history.length, &history.dropped, &sealed.end, &history.observed,
                            &sealed.first.begin, &sealed.first.end})
      *number = records_.read_number();
    const int64_t has_moments = records_.read_number();
    records_.end_record();
    check(history, has_moments);

    if (!sealed.first.empty())
      sealed.first_rows =
          read({SavedItem::first_rows, {0, sealed.first.size()}}, layer_.first_pool, 1);
    if (has_moments != 0) sealed.moments = read({SavedItem::moments}, layer_.moment_pool, 1);
    const int64_t due = layer_.due_for(history.length - 1);
    for (int64_t start = history.held().begin; start < history.length; start += kPageTokens) {
      const auto pages_until = [&](int64_t end) { return ceil_div(end - start, kPageTokens); };
      Slot& slot = history.slots.emplace_back();
      if (start < sealed.end) {
        slot.sealed = read({SavedItem::sealed, cells_of({0, sealed.end}, start)},
                           layer_.sealed_pool, pages_until(sealed.end));
      }
      const Range cells = cells_of(history.open(), start);
      if (cells.empty()) continue;
      read_marks(slot, cells);
      slot.open = read({SavedItem::open, cells, slot.has_query},
                       start < due ? layer_.prompt_pool : layer_.open_pool,
                       pages_until(start < due ? due : history.length));
      if (!layer_.open.statistics(nullptr)) slot.has_query.reset();
    }
    return history;
  }

 private:
  void check(const History& history, int64_t has_moments) const {
    const auto is_within = [](int64_t number, int64_t least, int64_t most) {
      return least <= number && number <= most;
    };
    const SealedPart& sealed = history.sealed;
    records_.expect(is_within(history.length, 0, kMaxLength) &&
                        is_within(history.dropped, 0, history.length / kPageTokens) &&
                        is_within(history.observed, 0, history.length) &&
                        is_within(sealed.end, history.held().begin,
                                  layer_.seals ? history.length : history.held().begin),
                    "a sequence's length");
    const Range first = sealed.first;
    records_.expect(
        first == Range{} || (layer_.seals && first.begin >= 0 &&
                             is_within(first.end, history.held().begin + 1, sealed.end) &&
                             is_within(first.size(), 1, kFirstTokens)),
        "the place of a sequence's first tokens");
    records_.expect(is_within(has_moments, 0, layer_.has_feedback() ? 1 : 0),
                    "a sequence's statistics");
    if (history.length > capacity_) {
      fail(KVA_CACHE_FULL, "a saved sequence has ", history.length,
           " tokens, but the cache's capacity is ", capacity_);
    }
  }

  void read_marks(Slot& slot, Range cells) const {
    for (PageBits* bits : {&slot.padding, &slot.has_query}) {
      *bits = static_cast<uint64_t>(records_.read_number());
      *bits |= PageBits(static_cast<uint64_t>(records_.read_number())) << 64;
    }
    records_.end_record();
    const PageBits others = ~(~(PageBits().set() << cells.size()) << cells.begin);
    records_.expect(((slot.padding | slot.has_query) & others).none() &&
                        (slot.has_query.none() || layer_.has_feedback()),
                    "what is noted of a page's tokens");
  }

  // The history claims so many more pages of this pool, with this one.
  PageRef read(const SavedItem& item, Pool& pool, int64_t claimed) {
    if (const int64_t number = records_.read_number(); number != 0) {
      records_.expect(
          number > 0 && number <= std::ssize(items_) && items_[number - 1].first == item,
          "the number of a shared page");
      records_.end_record();
      return items_[number - 1].second;
    }
    std::span<const std::byte> bytes = records_.read(item.bytes(layer_));
    records_.end_record();
    if (pool.used() == pool.size())
      layer_.make_room(pool, std::clamp<int64_t>(pool.used(), 1, claimed), capacity_);
    PageRef page = pool.take();
    if (item.kind == SavedItem::moments) {
      std::ranges::copy(bytes, page->address);
    } else {
      page_.clear(item.layout(layer_));
      item.for_each_run(layer_, page_, [&](std::byte* data, int64_t count) {
        if (data != nullptr) std::copy_n(bytes.data(), count, data);
        bytes = bytes.subspan(count);
      });
      for (const View& rows : {page_.keys(), page_.values()}) check_scales(rows);
      page_.write_to(*page, queue_);
    }
    items_.emplace_back(item, page);
    return page;
  }

  // Kernels count on the scales of a uniform format to be finite and not negative.
  void check_scales(const View& rows) const {
    if (!rows.format->is_uniform()) return;
    for_each_row(rows, [&](const RowIndex& at) {
      records_.expect(kvattn::read<uint16_t>(rows.row(at)) < 0x7C00, "a scale");
    });
  }

  Layer& layer_;
  RecordReader& records_;
  HostPage& page_;
  void* queue_;
  int64_t capacity_;
  std::vector<std::pair<SavedItem, PageRef>> items_;
};

// A ring's window may differ, since that can be changed at any time.
void require_alike(int64_t number, const kva_cache_layer& saved, const kva_cache_layer& own) {
  const auto same = [&](const char* name, auto in_file, auto in_cache) {
    require(in_file == in_cache, "the saved cache does not match: its layer ", number, " has ",
            name, " ", in_file, ", but this cache's has ", in_cache);
  };
  const auto name_of = [](kva_format format) {
    return std::string_view(cache_format_of("a saved layer", format).name);
  };
  same("heads", saved.heads, own.heads);
  same("key_size", saved.key_size, own.key_size);
  same("value_size", saved.value_size, own.value_size);
  same("key_format", name_of(saved.key_format), name_of(own.key_format));
  same("value_format", name_of(saved.value_format), name_of(own.value_format));
  same("flags", saved.flags, own.flags);
  same("exact_tokens", saved.exact_tokens, own.exact_tokens);
}

}  // namespace

Loader::Loader(const kva_stream& stream, const RowLaunch& how)
    : how_(how), records_(stream, how.cancellation) {
  const std::span start = records_.read_some(kSavedMagic.size());
  require(!start.empty(), "the saved cache is empty");
  require(std::ranges::equal(start, std::as_bytes(std::span(kSavedMagic)).first(start.size())),
          R"(this is not a saved kvattn cache: it does not begin with "kvattn\r\n")");
  const int64_t version = records_.read_number();
  records_.end_record();
  if (version > kSavedVersion) {
    fail(KVA_UNSUPPORTED, "the saved cache is from a newer kvattn: its format has version ",
         version, ", and kvattn ", kva_version(), " reads up to ", kSavedVersion);
  }
  records_.expect(version >= 1, "its version");

  size_ = records_.read_number();
  const int64_t layers = records_.read_number();
  sequences_ = records_.read_number();
  capacity_ = records_.read_number();
  records_.end_record();
  records_.set_size(size_);
  records_.expect(layers >= 0 && sequences_ >= 1 && sequences_ <= kMaxSequences && capacity_ >= 1,
                  "its header");
  while (std::ssize(layers_) < layers) {
    std::array<int64_t, 8> fields{};
    for (int64_t& field : fields) field = records_.read_number();
    records_.end_record();
    const auto format = [&](int i) {
      return static_cast<kva_format>(std::clamp<int64_t>(fields[i], 0, INT32_MAX));
    };
    layers_.push_back({sizeof(kva_cache_layer), fields[0], fields[1], fields[2], format(3),
                       format(4), fields[5], static_cast<uint64_t>(fields[6]), fields[7]});
  }
}

void Loader::load_into(Cache& empty) {
  for (const kva_cache_layer& layer : layers_) empty.add_layer(layer);
  restore(empty, KVA_ALL_SEQUENCES);
}

void Loader::restore(Cache& cache, int64_t sequence) {
  const Range chosen = cache.chosen(sequence);
  require(sequence == KVA_ALL_SEQUENCES || sequences_ == 1, "the saved cache has ", sequences_,
          " sequences, so it cannot take the place of one");
  require(layers_.size() == cache.layers().size(), "the saved cache does not match: it has ",
          layers_.size(), " layers, but this cache has ", cache.layers().size());
  for (int64_t number = 0; const Layer& layer : cache.layers()) {
    require_alike(number, layers_[number], layer.description);
    ++number;
  }
  std::vector<std::pair<Pool*, int64_t>> sizes;
  std::vector<std::vector<History>> all;
  try {
    for (Layer& layer : cache.layers()) {
      for (const auto pool : Layer::kPools)
        sizes.emplace_back(&(layer.*pool), (layer.*pool).size());
      LayerReader reader(cache, layer, records_, how_.queue);
      for (std::vector<History>& own = all.emplace_back(); std::ssize(own) < sequences_;)
        own.push_back(reader.read());
    }
    records_.expect(records_.position() == size_, "its size");
  } catch (...) {
    all.clear();
    for (const auto& [pool, pages] : sizes) pool->shrink(pages);
    throw;
  }
  if (sequence == KVA_ALL_SEQUENCES) return cache.replace(std::move(all), sequences_);
  for (size_t number = 0; number < all.size(); ++number)
    cache.layers()[number].histories[chosen.begin] = std::move(all[number].front());
}

}  // namespace kvattn::cache
