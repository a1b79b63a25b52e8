// One layer of a cache: how its K and V are stored, and which pages each sequence has.
//
// A page is [token][head] of K, and then the same of V.
#pragma once

#include "cache/scratch.h"

namespace kvattn::cache {

// K or V.
struct Side {
  const Format* format;
  int64_t size;    // as callers see it
  int64_t padded;  // to whole blocks
  int rotation;    // as in Transform
  int64_t offset;  // in a page

  [[nodiscard]] int64_t row_bytes() const { return format->row_bytes(padded); }
  // Whether Q or the output can be used as it is.
  [[nodiscard]] bool is_plain() const { return rotation == 0 && padded == size; }
};

struct History {
  int64_t length = 0;
  int64_t dropped = 0;  // pages that a ring has given up, which came before `pages`
  std::vector<Page*> pages;
};

struct Layer {
  // Throws for a description that breaks a rule.
  Layer(const Backend& backend, const kva_cache_layer& description, int64_t sequences);

  [[nodiscard]] int64_t token_bytes() const { return pool.page_bytes() / kPageTokens; }
  [[nodiscard]] int64_t allocated_bytes() const;
  // Strides within a page, from the pool's origin.
  [[nodiscard]] View page_view(const char* name, const Side& side) const;
  [[nodiscard]] View mean_view() const;

  // The most pages that a sequence of this length holds, when it grows a few tokens at a time.
  [[nodiscard]] int64_t pages_for(int64_t length) const;
  // The first token that a query at this position may see.
  [[nodiscard]] int64_t window_start(int64_t position) const {
    return window == 0 ? 0 : std::max<int64_t>(position - window + 1, 0);
  }
  void set_window(int64_t keys_seen);
  void truncate(History& history, int64_t length) noexcept;
  // Keeps what the queries from `position` on can see, and a page more for undoing.
  void drop_before(History& history, int64_t position) noexcept;
  void replace(History& history, History&& other) noexcept;

  int64_t heads;
  Side keys, values;
  int64_t window = 0;
  bool wants_mean;

  Pool pool;
  int64_t reserved_pages = 0;
  std::vector<History> histories;
  std::vector<float> mean;  // [head][size], taken off every key; empty if there is none
  Room device_mean;
};

}  // namespace kvattn::cache
