// Entry points of the KV cache.
#include <optional>

#include "api/boundary.h"
#include "api/launch.h"
#include "backends/cpu/backend.h"
#include "cache/append.h"
#include "cache/attend.h"
#include "cache/read.h"
#include "cache/saved.h"
#include "cache/seal.h"

using namespace kvattn;

struct kva_cache {
  kva_cache(kva_context& owner, const kva_cache_options& options)
      : context(owner), contents(*owner.backend, host(), options) {
    const std::lock_guard guard(context.caches_lock);
    if (contents.scratch().gpu != nullptr) context.caches.push_back(this);
  }
  kva_cache(const kva_cache&) = delete;
  kva_cache& operator=(const kva_cache&) = delete;
  ~kva_cache() {
    if (contents.scratch().gpu == nullptr) return;
    const std::lock_guard guard(context.caches_lock);
    std::erase(context.caches, this);
  }

 private:
  // The context itself, if it is the CPU's.
  cache::Host host() {
    if (const Sealer* own = context.backend->sealer()) return {*own, context.threads};
    cpu_ = cpu::create({});
    cpu_threads_ = context.backend->device().memory() == KVA_MEMORY_HOST ? 1 : cpu_->threads_for(0);
    return {*cpu_->sealer(), cpu_threads_};
  }

  std::unique_ptr<Backend> cpu_;
  std::atomic<int> cpu_threads_{1};

 public:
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

// For a call that rearranges pages, which a fault that is found later could not undo.
template <class Body>
kva_status settled(kva_cache* cache, Body body) noexcept {
  return in_turn(cache, [&](cache::Cache& contents) {
    contents.journal().settle();
    body(contents);
  });
}

kva_launch begin_launch(kva_cache& cache, const kva_launch* given) {
  const kva_launch launch = read_launch(&cache.context, given);
  cache.contents.journal().begin(launch.queue);
  return launch;
}

// For a call that may wait.
kva_launch read_waitable_launch(const kva_context& context, const kva_launch* given) {
  const kva_launch launch = read_launch(&context, given);
  const auto* gpu = dynamic_cast<const gpu::Gpu*>(&context.backend->device());
  require(gpu == nullptr || !gpu->is_recording(launch.queue),
          "queue is a command buffer or is being captured, but this call must wait for it; of a "
          "cache's calls, only kva_cache_append and kva_cache_attend take such a queue");
  return launch;
}

// For a call that reads or writes pages from the host.
RowLaunch begin_settled_launch(kva_cache& cache, const kva_launch* given) {
  const kva_launch launch = read_waitable_launch(cache.context, given);
  cache.contents.journal().begin(launch.queue);
  cache.contents.journal().settle();
  return row_launch_of(launch);
}

// Without waiting for the turn of a cache that has nothing to hear from the GPU.
template <class Visit>
void for_each_journal(kva_context& context, Visit visit) {
  const std::lock_guard guard(context.caches_lock);
  for (kva_cache* cache : context.caches) {
    cache::Journal& journal = cache->contents.journal();
    if (journal.is_empty() || cache->turns.is_held_by_this_thread()) continue;
    const std::lock_guard turn(cache->turns);
    visit(journal);
  }
}

}  // namespace

void kvattn::synchronize_caches(kva_context& context, void* queue) {
  for_each_journal(context, [&](cache::Journal& journal) { journal.synchronize(queue); });
}

void kvattn::take_caches_off(kva_context& context, void* queue) {
  for_each_journal(context, [&](cache::Journal& journal) { journal.leave(queue); });
}

kva_status kva_cache_create(kva_context* context, const kva_cache_options* options,
                            kva_cache** cache) {
  return guarded([&] {
    kva_cache*& result = non_null("cache", cache);
    kva_context& owner = non_null("context", context);
    result = new kva_cache(owner, read_optional("options", options));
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

kva_status kva_cache_describe_layer(kva_cache* cache, int64_t layer, kva_cache_layer* description) {
  return reading(cache, [&](cache::Cache& contents) {
    write_sized("description", description, contents.layer_at(layer).description);
  });
}

kva_status kva_cache_length(kva_cache* cache, int64_t layer, int64_t sequence, int64_t* length) {
  return reading(cache, [&](cache::Cache& contents) {
    non_null("length", length) = contents.history(layer, sequence).length;
  });
}

kva_status kva_cache_dropped(kva_cache* cache, int64_t layer, int64_t sequence, int64_t* dropped) {
  return reading(cache, [&](cache::Cache& contents) {
    non_null("dropped", dropped) = contents.history(layer, sequence).held().begin;
  });
}

kva_status kva_cache_append(kva_cache* cache, const kva_cache_batch* batch, const kva_tensor* keys,
                            const kva_tensor* values, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    append(contents, read_sized("batch", batch), non_null("keys", keys), values,
           row_launch_of(begin_launch(*cache, launch)));
  });
}

kva_status kva_cache_plan(kva_cache* cache, const kva_cache_batch* batch,
                          const kva_attention* attention, kva_plan* plan) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const Backend& backend = *cache->context.backend;
    const cache::Attend call(contents, read_sized("batch", batch),
                             read_sized("attention", attention), backend.handles(false),
                             cache->context.threads, true);
    write_plan(backend, call.problem(), call.plan(), plan);
  });
}

kva_status kva_cache_prepare(kva_cache* cache, const kva_cache_batch* batch, const kva_tensor* keys,
                             const kva_attention* attention, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    kva_context& context = cache->context;
    const kva_cache_batch chosen = read_sized("batch", batch);
    const kva_launch how = read_waitable_launch(context, launch);
    contents.journal().begin(how.queue);
    std::optional<cache::TrialAppend> trial;
    if (keys != nullptr) trial.emplace(contents, chosen, *keys, row_launch_of(how));
    contents.journal().prepare(0);
    if (attention != nullptr) {
      cache::Attend call(contents, chosen, read_sized("attention", attention),
                         context.backend->handles(false), context.threads, false);
      call.prepare(trial ? &*trial : nullptr, row_launch_of(how));
      const Workspace workspace(context, how, call.problem(), call.workspace_bytes());
    }
    contents.journal().finish_queued_work();
  });
}

kva_status kva_cache_attend(kva_cache* cache, const kva_cache_batch* batch,
                            const kva_attention* attention, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    kva_context& context = cache->context;
    const kva_launch how = begin_launch(*cache, launch);
    const cache::Scratch& scratch = contents.scratch();
    cache::Attend call(contents, read_sized("batch", batch), read_sized("attention", attention),
                       context.backend->handles(), context.threads, !scratch.is_recording);
    const int64_t needed = call.workspace_bytes();
    if (how.workspace.handle == nullptr && context.workspace_bytes < needed)
      scratch.require_no_recording("a workspace");
    std::optional<Workspace> workspace(std::in_place, context, how, call.problem(), needed);
    if (call.observe(workspace->execution()))
      workspace.emplace(context, how, call.problem(), call.workspace_bytes());
    require_finished(call.run(workspace->execution()));
  });
}

kva_status kva_cache_truncate(kva_cache* cache, int64_t sequence, int64_t length) {
  return settled(cache, [&](cache::Cache& contents) { contents.truncate(sequence, length); });
}

kva_status kva_cache_copy(kva_cache* cache, int64_t from, int64_t to) {
  return settled(cache, [&](cache::Cache& contents) { contents.copy(from, to); });
}

kva_status kva_cache_reorder(kva_cache* cache, const kva_indices* sources) {
  return settled(cache, [&](cache::Cache& contents) {
    contents.reorder(optional_view_of("sources", non_null("sources", sources), {}));
  });
}

kva_status kva_cache_seal(kva_cache* cache, int64_t sequence, const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const RowLaunch how = begin_settled_launch(*cache, launch);
    const Range chosen = contents.chosen(sequence);
    for (int64_t i = chosen.begin; i < chosen.end; ++i) seal(contents, i, how);
  });
}

kva_status kva_cache_read(kva_cache* cache, int64_t layer, int64_t sequence, int64_t first,
                          const kva_tensor* keys, const kva_tensor* values,
                          const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    read_tokens(contents, layer, sequence, first, keys, values,
                begin_settled_launch(*cache, launch));
  });
}

kva_status kva_cache_save(kva_cache* cache, int64_t sequence, const kva_stream* stream,
                          const kva_launch* launch, int64_t* bytes) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const kva_stream to = read_optional("stream", stream);
    const int64_t size = save(contents, sequence, stream == nullptr ? nullptr : &to,
                              begin_settled_launch(*cache, launch));
    if (bytes != nullptr) *bytes = size;
  });
}

kva_status kva_cache_load(kva_context* context, const kva_stream* stream, const kva_launch* launch,
                          kva_cache** cache) {
  return guarded([&] {
    kva_cache*& result = non_null("cache", cache);
    kva_context& owner = non_null("context", context);
    const kva_stream from = read_sized("stream", stream);
    cache::Loader loader(from, row_launch_of(read_waitable_launch(owner, launch)));
    auto loaded = std::make_unique<kva_cache>(owner, loader.options());
    loader.load_into(loaded->contents);
    result = loaded.release();
  });
}

kva_status kva_cache_restore(kva_cache* cache, int64_t sequence, const kva_stream* stream,
                             const kva_launch* launch) {
  return in_turn(cache, [&](cache::Cache& contents) {
    const kva_stream from = read_sized("stream", stream);
    cache::Loader(from, begin_settled_launch(*cache, launch)).restore(contents, sequence);
  });
}
