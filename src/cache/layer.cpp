#include "cache/layer.h"

#include "core/error.h"

namespace kvattn::cache {
namespace {

constexpr int64_t kMaxHeads = 1 << 16;

int64_t checked_heads(const kva_cache_layer& description) {
  require(description.heads >= 1 && description.heads <= kMaxHeads, "heads is ", description.heads,
          "; it must be from 1 to ", kMaxHeads);
  return description.heads;
}

Side side_of(const char* size_name, int64_t size, const Format& format, uint64_t flags,
             int64_t offset) {
  require(size >= 1 && size <= kMaxHeadSize, size_name, " is ", size, "; it must be from 1 to ",
          kMaxHeadSize);
  // GPUs need rows of an even number of bytes.
  const int64_t padded = round_up(size, format.block_bytes() == 1 ? 2 : format.block_values);
  const bool rotates = format.encoding == Encoding::rotated ||
                       (!format.is_float() && (flags & KVA_CACHE_NO_ROTATION) == 0);
  const auto widest = static_cast<int>(std::min<int64_t>(padded & -padded, kRotationValues));
  return {&format, size, padded, rotates ? widest : 0, offset};
}

}  // namespace

Layer::Layer(const Backend& backend, const kva_cache_layer& description, int64_t sequences)
    : heads(checked_heads(description)),
      keys(side_of("key_size", description.key_size,
                   format_of("key_format", description.key_format), description.flags, 0)),
      values(side_of("value_size", description.value_size,
                     format_of("value_format", description.value_format), description.flags,
                     kPageTokens * heads * keys.row_bytes())),
      wants_mean(!keys.format->is_float() && (description.flags & KVA_CACHE_NO_KEY_MEAN) == 0),
      pool(backend.device(), values.offset + kPageTokens * heads * values.row_bytes()),
      histories(sequences),
      device_mean(backend.device()) {
  set_window(description.window);
  if (description.flags > (KVA_CACHE_NO_ROTATION | KVA_CACHE_NO_KEY_MEAN)) {
    fail(KVA_UNSUPPORTED, "flags is ", description.flags,
         "; this version has KVA_CACHE_NO_ROTATION and KVA_CACHE_NO_KEY_MEAN");
  }
  backend.require_usable(page_view("K, in whole blocks,", keys));
  backend.require_usable(page_view("V, in whole blocks,", values));
}

void Layer::set_window(int64_t keys_seen) {
  require(keys_seen >= 0, "window is ", keys_seen, "; it must be at least 1, or 0 for no ring");
  window = std::min(keys_seen, kMaxPosition);
}

int64_t Layer::allocated_bytes() const {
  int64_t bytes = pool.bytes() + device_mean.bytes() + bytes_of(mean) + bytes_of(histories);
  for (const History& history : histories) bytes += bytes_of(history.pages);
  return bytes;
}

View Layer::page_view(const char* name, const Side& side) const {
  return {{pool.size(), heads, kPageTokens, side.padded},
          name,
          side.format,
          pool.origin() == nullptr ? nullptr : pool.origin() + side.offset,
          0,
          side.row_bytes(),
          heads * side.row_bytes()};
}

View Layer::mean_view() const {
  View view = device_mean.floats("the key mean", {1, heads, 1, keys.size});
  view.batch_stride = view.token_stride = 0;
  return view;
}

int64_t Layer::pages_for(int64_t length) const {
  constexpr int64_t kBeyondWindow = 3;  // for undoing, being filled, and about to be dropped
  const int64_t all = ceil_div(length, kPageTokens);
  return window == 0 ? all : std::min(all, ceil_div(window, kPageTokens) + kBeyondWindow);
}

void Layer::truncate(History& history, int64_t length) noexcept {
  if (length >= history.length) return;
  if (length == 0) history.dropped = 0;
  history.length = length;
  for (; history.dropped + std::ssize(history.pages) > ceil_div(length, kPageTokens);
       history.pages.pop_back())
    pool.release(history.pages.back());
}

void Layer::drop_before(History& history, int64_t position) noexcept {
  const int64_t count = window_start(position - kPageTokens) / kPageTokens - history.dropped;
  if (count <= 0) return;
  for (Page* page : std::span(history.pages).first(count)) pool.release(page);
  history.pages.erase(history.pages.begin(), history.pages.begin() + count);
  history.dropped += count;
}

void Layer::replace(History& history, History&& other) noexcept {
  for (Page* page : other.pages) ++page->owners;
  truncate(history, 0);
  history = std::move(other);
}

}  // namespace kvattn::cache
