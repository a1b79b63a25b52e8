#include <map>

#include "cache/saved.h"

namespace kvattn::cache {
namespace {

class LayerWriter {
 public:
  LayerWriter(const Layer& layer, RecordWriter& records, HostPage& page, void* queue)
      : layer_(layer), records_(records), page_(page), queue_(queue) {}

  void write(const History& history) {
    const SealedPart& sealed = history.sealed;
    records_.add({history.length, history.dropped, sealed.end, history.observed, sealed.first.begin,
                  sealed.first.end, sealed.moments ? 1 : 0});
    records_.end_record();
    if (sealed.first_rows)
      write({SavedItem::first_rows, {0, sealed.first.size()}}, *sealed.first_rows);
    if (sealed.moments) write({SavedItem::moments}, *sealed.moments);
    for (int64_t start = history.held().begin; start < history.length; start += kPageTokens) {
      const Slot& slot = history.slot_of(start);
      if (slot.sealed) write({SavedItem::sealed, cells_of({0, sealed.end}, start)}, *slot.sealed);
      if (!slot.open) continue;
      for (const PageBits& bits : {slot.padding, slot.has_query}) {
        records_.add({static_cast<int64_t>((bits << 64 >> 64).to_ullong()),
                      static_cast<int64_t>((bits >> 64).to_ullong())});
      }
      records_.end_record();
      write({SavedItem::open, cells_of(history.open(), start), slot.has_query}, *slot.open);
    }
  }

 private:
  struct Written {
    SavedItem item;
    int64_t number;
  };

  void write(const SavedItem& item, const Page& page) {
    const auto [begin, end] = written_.equal_range(&page);
    const auto same =
        std::find_if(begin, end, [&](const auto& one) { return one.second.item == item; });
    records_.add({same == end ? 0 : same->second.number});
    if (same == end) {
      ++count_;
      if (page.owners > 1) written_.emplace(&page, Written{item, count_});
      add_contents(item, page);
    }
    records_.end_record();
  }

  void add_contents(const SavedItem& item, const Page& page) const {
    if (records_.is_counting() || item.kind == SavedItem::moments)
      return records_.add(page.address, item.bytes(layer_));
    page_.look_at(item.layout(layer_), page, queue_);
    item.for_each_run(layer_, page_,
                      [&](const std::byte* data, int64_t bytes) { records_.add(data, bytes); });
  }

  const Layer& layer_;
  RecordWriter& records_;
  HostPage& page_;
  void* queue_;
  int64_t count_ = 0;
  std::multimap<const Page*, Written> written_;
};

int64_t write_cache(Cache& cache, Range sequences, int64_t size, const kva_stream* stream,
                    const RowLaunch& how) {
  RecordWriter records(stream, how.cancellation);
  records.add(kSavedMagic.data(), kSavedMagic.size());
  records.add({kSavedVersion});
  records.end_record();
  records.add({size, std::ssize(cache.layers()), sequences.size(), cache.capacity()});
  records.end_record();
  for (const Layer& layer : cache.layers()) {
    const kva_cache_layer& own = layer.description;
    records.add({own.heads, own.key_size, own.value_size, own.key_format, own.value_format,
                 own.window, static_cast<int64_t>(own.flags), own.exact_tokens});
    records.end_record();
  }
  for (const Layer& layer : cache.layers()) {
    LayerWriter writer(layer, records, cache.scratch().exact, how.queue);
    for (int64_t i = sequences.begin; i < sequences.end; ++i) writer.write(layer.histories[i]);
  }
  return records.bytes();
}

}  // namespace

int64_t SavedItem::bytes(const Layer& layer) const {
  if (kind == moments) return layer.moment_pool.page_bytes();
  const PageLayout& own = layout(layer);
  return cells.size() * layer.heads * own.stored_bytes() +
         (kind == sealed ? own.statistics(nullptr).token_stride : 0) +
         static_cast<int64_t>(has_query.count()) * layer.heads * own.keys.size;
}

int64_t save(Cache& cache, int64_t sequence, const kva_stream* stream, const RowLaunch& how) {
  const Range sequences = cache.chosen(sequence);
  const int64_t size = write_cache(cache, sequences, 0, nullptr, how);
  if (stream == nullptr) return size;
  require(stream->data == nullptr || stream->bytes >= size, "stream has room for ", stream->bytes,
          " bytes, but the saved cache takes ", size);
  return write_cache(cache, sequences, size, stream, how);
}

}  // namespace kvattn::cache
