#include "cache/layer.h"

#include "core/error.h"

namespace kvattn::cache {
namespace {

constexpr int64_t kMaxHeads = 1 << 16;
constexpr int64_t kFewTokens = 32;
// The most that two pages hold, when a few tokens are appended at a time.
constexpr int64_t kUsualExactTokens = kPageTokens - kFewTokens;
constexpr int64_t kPartAlignment = 64;
// A long prompt fills a ring with pages that it soon gives back, which it can only do by the slab.
constexpr int64_t kMostSlabsPerAppend = 16;

bool is_latent(const kva_cache_layer& layer) { return (layer.flags & KVA_CACHE_LATENT) != 0; }

// Error feedback moves K's error to where queries are small, and adds to it. V would suffer that.
bool takes_feedback(const kva_cache_layer& layer) {
  return cache_format_of("", layer.key_format).is_uniform() && !is_latent(layer);
}

void check_latent(const kva_cache_layer& layer) {
  require(layer.value_size <= layer.key_size, "value_size is ", layer.value_size,
          ", but a latent layer's V is the start of its K, whose size is ", layer.key_size);
  require(layer.value_format == layer.key_format, "value_format is ",
          cache_format_of("", layer.value_format).name,
          ", but a latent layer's V is the start of its K, whose format is ",
          cache_format_of("", layer.key_format).name);
}

kva_cache_layer checked(kva_cache_layer layer) {
  require(layer.heads >= 1 && layer.heads <= kMaxHeads, "heads is ", layer.heads,
          "; it must be from 1 to ", kMaxHeads);
  const auto check_side = [](const char* size_name, int64_t size, const char* format_name,
                             kva_format format) {
    cache_format_of(format_name, format);
    require(size >= 1 && size <= kMaxHeadSize, size_name, " is ", size, "; it must be from 1 to ",
            kMaxHeadSize);
  };
  if (is_latent(layer) && layer.value_format == 0) layer.value_format = layer.key_format;
  check_side("key_size", layer.key_size, "key_format", layer.key_format);
  check_side("value_size", layer.value_size, "value_format", layer.value_format);
  if (layer.flags > (KVA_CACHE_NO_ROTATION | KVA_CACHE_NO_KEY_MEAN | KVA_CACHE_LATENT)) {
    fail(KVA_UNSUPPORTED, "flags is ", layer.flags,
         "; this version has KVA_CACHE_NO_ROTATION, KVA_CACHE_NO_KEY_MEAN and KVA_CACHE_LATENT");
  }
  if (is_latent(layer)) {
    check_latent(layer);
    layer.flags |= KVA_CACHE_NO_KEY_MEAN;  // kernels add a mean back to logits, but not to V
  }
  require(layer.exact_tokens >= KVA_NO_EXACT_TOKENS, "exact_tokens is ", layer.exact_tokens,
          "; it must be at least 1, 0 for the default, or KVA_NO_EXACT_TOKENS");
  layer.exact_tokens =
      layer.exact_tokens == 0 ? kUsualExactTokens : std::min(layer.exact_tokens, kMaxPosition);
  return layer;
}

// GPUs need rows of an even number of bytes.
int padding_step(const Format& format) {
  return format.block_bytes() == 1 ? 2 : format.block_values;
}

Side side_of(kva_format number, int64_t size, uint64_t flags) {
  const Format& format = cache_format_of("", number);
  const int64_t padded = round_up(size, padding_step(format));
  const bool rotates = format.encoding == Encoding::rotated ||
                       (!format.is_float() && (flags & KVA_CACHE_NO_ROTATION) == 0);
  const auto widest = static_cast<int>(std::min<int64_t>(padded & -padded, kRotationValues));
  return {&format, size, padded, rotates ? widest : 0};
}

bool needs_sealing(const kva_cache_layer& layer) {
  const auto needs = [&](kva_format number) {
    const Format& format = cache_format_of("", number);
    return format.is_uniform() || (!format.is_float() && layer.exact_tokens > 0);
  };
  return needs(layer.key_format) || needs(layer.value_format);
}

PageLayout layout_of(const kva_cache_layer& layer, int64_t tokens, bool is_exact) {
  const auto side = [&](kva_format number, int64_t size) {
    const bool is_kept = !is_exact || cache_format_of("", number).is_float();
    return side_of(is_kept ? number : KVA_FORMAT_F16, size, layer.flags);
  };
  const Side keys = side(layer.key_format, layer.key_size);
  if (is_latent(layer)) return {layer.heads, tokens, keys, layer.value_size};
  return {layer.heads, tokens, keys, side(layer.value_format, layer.value_size)};
}

// One byte is plenty for a sample: its error is far below the moments' damping.
PageLayout open_layout(const kva_cache_layer& layer, const Device& device) {
  PageLayout layout = layout_of(layer, kPageTokens, needs_sealing(layer));
  if (takes_feedback(layer) && device.memory() == KVA_MEMORY_HOST)
    layout.add_statistics(formats::f8_e4m3, layer.key_size, kPageTokens);
  return layout;
}

PageLayout sealed_layout(const kva_cache_layer& layer) {
  PageLayout layout = layout_of(layer, kPageTokens, false);
  if (!layout.keys.format->is_float() && (layer.flags & KVA_CACHE_NO_KEY_MEAN) == 0) {
    layout.add_statistics(formats::f16, layout.keys.padded, 1);
  } else if (layout.values.format->is_uniform()) {
    layout.bytes += kPageTokens;  // GPUs read a little past such a row
  }
  return layout;
}

const Device& host_device() {
  static const Device host;
  return host;
}

}  // namespace

PageLayout::PageLayout(int64_t head_count, int64_t token_count, const Side& k, const Side& v)
    : heads(head_count), tokens(token_count), keys(k), values(v) {
  values.offset = round_up(tokens * heads * keys.row_bytes(), kPartAlignment);
  bytes = statistics_offset_ =
      round_up(values.offset + tokens * heads * values.row_bytes(), kPartAlignment);
}

PageLayout::PageLayout(int64_t head_count, int64_t token_count, const Side& latent,
                       int64_t value_size)
    : heads(head_count), tokens(token_count), keys(latent), values(latent), is_latent(true) {
  values.size = value_size;
  values.padded = round_up(value_size, std::max(padding_step(*keys.format), keys.rotation));
  bytes = statistics_offset_ = round_up(tokens * heads * keys.row_bytes(), kPartAlignment);
}

void PageLayout::add_statistics(const Format& format, int64_t size, int64_t token_count) {
  statistics_ = rows("statistics", {&format, size, size, 0}, nullptr);
  statistics_.tokens = token_count;
  bytes = round_up(bytes + token_count * statistics_.token_stride, kPageTokens);
}

View PageLayout::rows(const char* name, const Side& side, std::byte* start) const {
  const int64_t stride = (is_latent ? keys : side).row_bytes();
  return {{1, heads, tokens, side.padded},
          name,
          side.format,
          start == nullptr ? nullptr : start + side.offset,
          0,
          stride,
          heads * stride};
}

View PageLayout::statistics(std::byte* start) const {
  View view = statistics_;
  if (view && start != nullptr) view.data = start + statistics_offset_;
  return view;
}

Layer::Layer(const Backend& backend, const kva_cache_layer& given, int64_t sequences)
    : description(checked(given)),
      heads(description.heads),
      exact_tokens(std::max<int64_t>(description.exact_tokens, 0)),
      seals(needs_sealing(description)),
      open(open_layout(description, backend.device())),
      first(layout_of(description, kFirstTokens, true)),
      sealed(sealed_layout(description)),
      open_pool(backend.device(), open.bytes),
      prompt_pool(backend.device(), open.bytes),
      first_pool(backend.device(), first.bytes),
      sealed_pool(backend.device(), sealed.bytes),
      moment_pool(host_device(), formats::f32.row_bytes(heads * moment_floats(sealed.keys.padded))),
      histories(sequences) {
  set_window(given.window);
  backend.require_usable(sealed.rows("K, in whole blocks,", sealed.keys, nullptr));
  backend.require_usable(sealed.rows("V, in whole blocks,", sealed.values, nullptr));
}

void Layer::set_window(int64_t keys_seen) {
  require(keys_seen >= 0, "window is ", keys_seen, "; it must be at least 1, or 0 for no ring");
  description.window = std::min(keys_seen, kMaxPosition);
}

bool Layer::has_feedback() const { return takes_feedback(description); }

int64_t Layer::used_bytes() const {
  int64_t bytes = 0;
  for (const auto pool : kPools) bytes += (this->*pool).used() * (this->*pool).page_bytes();
  return bytes;
}

int64_t Layer::allocated_bytes() const {
  int64_t bytes = bytes_of(histories);
  for (const auto pool : kPools) bytes += (this->*pool).bytes();
  for (const History& history : histories) bytes += bytes_of(history.slots);
  return bytes;
}

int64_t Layer::ring_pages() const {
  constexpr int64_t kBeyondWindow = 3;  // for undoing, being filled, and about to be dropped
  const int64_t window = description.window;
  return window == 0 ? INT64_MAX : ceil_div(window, kPageTokens) + kBeyondWindow;
}

std::array<std::pair<Pool*, int64_t>, 4> Layer::pages_for(int64_t length) {
  const int64_t count = std::ssize(histories);
  const int64_t all = std::min(ceil_div(length, kPageTokens), ring_pages());
  const int64_t tail = seals ? ceil_div(exact_tokens + kFewTokens, kPageTokens) + 1 : all;
  const int64_t due = std::min(due_for(length - 1) / kPageTokens, ring_pages());
  const bool has_moments = due > 0 && open.statistics(nullptr);
  return {{{&open_pool, count * std::min(all, tail)},
           {&sealed_pool, count * due},
           {&first_pool, due > 0 && exact_tokens > 0 ? count : 0},
           {&moment_pool, has_moments ? count + 1 : 0}}};
}

void Layer::make_room(Pool& pool, int64_t count, int64_t capacity) {
  if (pool.used() + count <= pool.size()) return;
  int64_t full = 0;
  for (const auto& [own, pages] : pages_for(capacity)) full = own == &pool ? pages : full;
  pool.make_room(
      count, full,
      std::max({ring_pages(), count / kMostSlabsPerAppend, pool.size() / Pool::kGrowthDivisor}));
}

void Layer::drop_before(History& history, int64_t position) const noexcept {
  if (description.window != 0)
    history.drop_pages_before(position - kPageTokens - description.window + 1);
}

}  // namespace kvattn::cache
