// Entry points of the KV cache.
#include "api/boundary.h"
#include "api/launch.h"
#include "cache/append.h"
#include "cache/attend.h"

using namespace kvattn;

struct kva_cache {
  kva_context& context;
  cache::Cache contents;
  Turns turns{"cache"};
};

namespace {

template <class Body>
kva_status in_turn(kva_cache* cache, Body body) noexcept {
  return guarded([&] {
    const std::lock_guard turn(non_null("cache", cache).turns);
    body(cache->contents);
  });
}

// For a call that only reads, which a launch's callback may make in the turn of another.
template <class Body>
kva_status reading(kva_cache* cache, Body body) noexcept {
  if (cache == nullptr || !cache->turns.is_held_by_this_thread()) return in_turn(cache, body);
  return guarded([&] { body(cache->contents); });
}

// A cache's host side must follow what its device has done, so its calls wait.
kva_launch read_waitable_launch(const kva_context& context, const kva_launch* given) {
  const kva_launch launch = read_launch(&context, given);
  require(launch.queue == nullptr || context.backend->device().memory() == KVA_MEMORY_DEVICE,
          "queue is a command buffer, which a cache cannot wait for; pass null");
  return launch;
}

}  // namespace

kva_status kva_cache_create(kva_context* context, const kva_cache_options* options,
                            kva_cache** cache) {
  return guarded([&] {
    kva_cache*& result = non_null("cache", cache);
    kva_context& owner = non_null("context", context);
    result = new kva_cache{owner, {*owner.backend, read_optional("options", options)}};
  });
}

void kva_cache_destroy(kva_cache* cache) { delete cache; }

kva_status kva_cache_add_layer(kva_cache* cache, const kva_cache_layer* layer, int64_t* number) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const int64_t added = contents.add_layer(read_sized("layer", layer));
    if (number != nullptr) *number = added;
  });
}

kva_status kva_cache_set_window(kva_cache* cache, int64_t layer, int64_t window) {
  return in_turn(cache, [&](cache::Cache& contents) { contents.set_window(layer, window); });
}

kva_status kva_cache_reserve(kva_cache* cache, int64_t length) {
  return in_turn(cache, [&](cache::Cache& contents) { contents.reserve(length); });
}

kva_status kva_cache_describe(kva_cache* cache, kva_cache_info* info) {
  return reading(cache,
                 [&](cache::Cache& contents) { write_sized("info", info, contents.describe()); });
}

kva_status kva_cache_length(kva_cache* cache, int64_t layer, int64_t sequence, int64_t* length) {
  return reading(cache, [&](cache::Cache& contents) {
    non_null("length", length) = contents.history(layer, sequence).length;
  });
}

kva_status kva_cache_dropped(kva_cache* cache, int64_t layer, int64_t sequence, int64_t* dropped) {
  return reading(cache, [&](cache::Cache& contents) {
    non_null("dropped", dropped) = contents.history(layer, sequence).dropped * cache::kPageTokens;
  });
}

kva_status kva_cache_append(kva_cache* cache, const kva_cache_batch* batch, const kva_tensor* keys,
                            const kva_tensor* values, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    append(contents, read_sized("batch", batch), non_null("keys", keys), non_null("values", values),
           row_launch_of(read_waitable_launch(cache->context, launch)));
  });
}

kva_status kva_cache_plan(kva_cache* cache, const kva_cache_batch* batch,
                          const kva_attention* attention, kva_plan* plan) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const Backend& backend = *cache->context.backend;
    const cache::Attend call(contents, read_sized("batch", batch),
                             read_sized("attention", attention), backend.handles(false),
                             cache->context.threads);
    write_plan(backend, call.problem(), call.plan(), plan);
  });
}

kva_status kva_cache_attend(kva_cache* cache, const kva_cache_batch* batch,
                            const kva_attention* attention, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    kva_context& context = cache->context;
    const kva_launch how = read_waitable_launch(context, launch);
    cache::Attend call(contents, read_sized("batch", batch), read_sized("attention", attention),
                       context.backend->handles(), context.threads);
    const Workspace workspace(context, how, call.problem(), call.plan().workspace_bytes);
    require_finished(call.run(workspace.execution()));
  });
}

kva_status kva_cache_truncate(kva_cache* cache, int64_t sequence, int64_t length) {
  return in_turn(cache, [&](cache::Cache& contents) { contents.truncate(sequence, length); });
}

kva_status kva_cache_copy(kva_cache* cache, int64_t from, int64_t to) {
  return in_turn(cache, [&](cache::Cache& contents) { contents.copy(from, to); });
}

kva_status kva_cache_reorder(kva_cache* cache, const kva_indices* sources) {
  return in_turn(cache, [&](cache::Cache& contents) {
    contents.reorder(optional_view_of("sources", non_null("sources", sources), {}));
  });
}
