// Saving and loading. docs/saved-caches.md gives the format, which every later version must read.
#pragma once

#include <string_view>

#include "cache/cache.h"
#include "cache/records.h"

namespace kvattn::cache {

inline constexpr std::string_view kSavedMagic = "kvattn\r\n";
inline constexpr int64_t kSavedVersion = 1;

// What a history holds in one page of a pool. Sequences that share it save it once.
struct SavedItem {
  enum Kind : uint8_t { first_rows, moments, sealed, open };
  Kind kind;
  Range cells;
  PageBits has_query;

  bool operator==(const SavedItem&) const = default;
  // For any kind but the moments.
  [[nodiscard]] const PageLayout& layout(const Layer& layer) const {
    return kind == first_rows ? layer.first : kind == sealed ? layer.sealed : layer.open;
  }
  [[nodiscard]] int64_t bytes(const Layer& layer) const;
  // Calls visit(data, bytes) for each run of the page's bytes that is saved. A page on a GPU has no
  // room for queries, so their data is then null.
  template <class Visit>
  void for_each_run(const Layer& layer, const HostPage& page, Visit visit) const {
    const std::array sides{page.keys(), page.values()};
    for (const View& rows : std::span(sides).first(layer.open.stored_sides()))
      visit(rows.row({0, 0, cells.begin}), cells.size() * rows.token_stride);
    const View statistics = page.statistics();
    if (kind == sealed && statistics) visit(statistics.data, statistics.token_stride);
    for (int64_t cell = cells.begin; cell < cells.end; ++cell) {
      if (has_query[cell])
        visit(statistics ? statistics.row({0, 0, cell}) : nullptr,
              layer.heads * layer.open.keys.size);
    }
  }
};

// Returns the size. With no stream, that is all.
int64_t save(Cache& cache, int64_t sequence, const kva_stream* stream, const RowLaunch& how);

// Reads a saved cache, first as far as its layers' descriptions.
class Loader {
 public:
  Loader(const kva_stream& stream, const RowLaunch& how);

  // For a cache of one sequence, which load_into() makes the saved one.
  [[nodiscard]] kva_cache_options options() const { return {.capacity = capacity_}; }
  void load_into(Cache& empty);
  // Changes nothing if it throws.
  void restore(Cache& cache, int64_t sequence);

 private:
  RowLaunch how_;
  RecordReader records_;
  int64_t size_ = 0, sequences_ = 0, capacity_ = 0;
  std::vector<kva_cache_layer> layers_;
};

}  // namespace kvattn::cache
