// One layer of a cache: how its K and V are stored, and which pages each sequence has.
#pragma once

#include "cache/history.h"
#include "core/backend.h"

namespace kvattn::cache {

// K or V.
struct Side {
  const Format* format;
  int64_t size;        // as callers see it
  int64_t padded;      // to whole blocks
  int rotation;        // as in Transform
  int64_t offset = 0;  // in a page

  [[nodiscard]] int64_t row_bytes() const { return format->row_bytes(padded); }
  // Whether Q or the output can be used as it is.
  [[nodiscard]] bool is_plain() const { return rotation == 0 && padded == size; }
  // Ahead of encoding. A turbo format's encoder does its own rotation.
  [[nodiscard]] Transform transform() const {
    return {format->encoding == Encoding::rotated ? 0 : rotation};
  }
};

// A page is [token][head] of K, the same of V, and then any statistics: an open page's samples of
// the queries, or a sealed page's mean keys. A latent page has only K, and V is the start of each
// row: as many whole blocks and rotated runs as cover its size.
struct PageLayout {
  PageLayout(int64_t head_count, int64_t token_count, const Side& k, const Side& v);
  PageLayout(int64_t head_count, int64_t token_count, const Side& latent, int64_t value_size);
  void add_statistics(const Format& format, int64_t size, int64_t token_count);

  // Of a page at `start`, which may be null.
  [[nodiscard]] View rows(const char* name, const Side& side, std::byte* start) const;
  // Absent if there are none.
  [[nodiscard]] View statistics(std::byte* start) const;

  // How many of K and V have bytes of their own.
  [[nodiscard]] size_t stored_sides() const { return is_latent ? 1 : 2; }
  // Of one head of one token.
  [[nodiscard]] int64_t stored_bytes() const {
    return keys.row_bytes() + (is_latent ? 0 : values.row_bytes());
  }
  // Null if the side lies row by row. An order serves K or V, so a latent page keeps its rows.
  [[nodiscard]] const PageOrder* order_of(const Side& side, const Backend& backend) const {
    return side.format->is_uniform() && !is_latent ? backend.uniform_order() : nullptr;
  }

  int64_t heads, tokens;
  Side keys, values;
  bool is_latent = false;
  int64_t bytes;

 private:
  View statistics_;
  int64_t statistics_offset_;
};

struct Layer {
  // Throws for a description that breaks a rule.
  Layer(const Backend& backend, const kva_cache_layer& given, int64_t sequences);

  [[nodiscard]] int64_t token_bytes() const { return (seals ? sealed : open).bytes / kPageTokens; }
  [[nodiscard]] int64_t used_bytes() const;
  [[nodiscard]] int64_t allocated_bytes() const;
  [[nodiscard]] bool has_feedback() const;
  // Kernels reach every open page by its distance from this one, which is null if there are none.
  [[nodiscard]] std::byte* open_origin() const {
    return open_pool.origin() != nullptr ? open_pool.origin() : prompt_pool.origin();
  }

  // The end of the pages that may be sealed for a query at this position.
  [[nodiscard]] int64_t due_for(int64_t position) const {
    return seals ? round_down(std::max<int64_t>(position - exact_tokens, 0), kPageTokens) : 0;
  }
  // What each pool holds when all sequences have grown to this length, a few tokens at a time.
  [[nodiscard]] std::array<std::pair<Pool*, int64_t>, 4> pages_for(int64_t length);
  // Makes `count` pages spare. No sequence grows beyond `capacity`.
  void make_room(Pool& pool, int64_t count, int64_t capacity);

  void set_window(int64_t keys_seen);
  // Keeps what the queries from `position` on can see, and a page more for undoing.
  void drop_before(History& history, int64_t position) const noexcept;

  kva_cache_layer description;  // with its defaults filled in, and today's window
  int64_t heads;
  int64_t exact_tokens;  // 0 for none, not even the first ones
  bool seals;
  PageLayout open, first, sealed;

  // A prompt's open pages are soon sealed. Apart from the others, they can then be freed.
  Pool open_pool, prompt_pool, first_pool, sealed_pool;
  Pool moment_pool;  // in host memory
  static constexpr std::array kPools{&Layer::open_pool, &Layer::prompt_pool, &Layer::first_pool,
                                     &Layer::sealed_pool, &Layer::moment_pool};
  std::vector<History> histories;
  int64_t unsettled_tokens = 0;  // no sequence has more than this in the journal

 private:
  [[nodiscard]] int64_t ring_pages() const;
};

// How far a page lies from an origin, which may be in another allocation.
inline int64_t distance(const std::byte* origin, const Page& page) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(page.address) -
                              reinterpret_cast<uintptr_t>(origin));
}

}  // namespace kvattn::cache
