#include "exact_tokens.h"

#include <cinttypes>
#include <cstdio>

#include "report.h"

namespace kvattn::ggml {
namespace {

// What makes it worth calling on another thread.
constexpr int64_t kValuesPerThread = 4096, kCopiesPerThread = 16;

// Some of its batches, or if it has one, some of its queries.
kva_tensor piece_of(kva_tensor tensor, int64_t begin, int64_t end) {
  const bool by_batch = tensor.batches > 1;
  tensor.data.offset += begin * (by_batch ? tensor.batch_stride : tensor.token_stride);
  (by_batch ? tensor.batches : tensor.tokens) = end - begin;
  return tensor;
}

// Into the first call's output.
kva_status merge(const kva::Context& context, const kva_attention& first,
                 const kva_attention& second, HostThreads& threads) {
  const kva_tensor& output = first.output;
  const int64_t count = output.batches > 1 ? output.batches : output.tokens;
  const int64_t values = output.batches * output.heads * output.tokens * output.size;
  std::atomic<kva_status> merged{KVA_OK};
  threads.split(count, kValuesPerThread * count / values, [&](int64_t begin, int64_t end) {
    const auto own = [&](const kva_tensor& tensor) { return piece_of(tensor, begin, end); };
    const std::array outputs{own(first.output), own(second.output)};
    const std::array log_sum_exps{own(first.log_sum_exp), own(second.log_sum_exp)};
    const kva_partials parts{.struct_size = sizeof parts,
                             .count = 2,
                             .outputs = outputs.data(),
                             .log_sum_exps = log_sum_exps.data(),
                             .output = outputs[0]};
    if (const kva_status status = kva_merge(context.get(), &parts, nullptr)) merged = status;
  });
  return merged;
}

// In decode, sharing out the copies costs more than it saves. So one thread takes them all if that
// is within its share of the work. The bits are the same either way.
bool is_for_one_thread(const CopiedKeys& keys, const HostThreads& threads) {
  constexpr int64_t kDecodeQueries = 8;
  constexpr int64_t kCellsPerCopy = 4;  // that take about as long to attend to
  return keys.queries() <= kDecodeQueries &&
         keys.width() * kCellsPerCopy * threads.count() <= keys.columns();
}

bool check_on_all_threads(LayerCopies& copies, HostThreads& threads) {
  std::atomic<bool> are_current{true};
  threads.split(std::ssize(copies.all), kCopiesPerThread, [&](int64_t begin, int64_t end) {
    if (!copies.check(std::span(copies.all).subspan(begin, end - begin))) are_current = false;
  });
  return are_current;
}

kva_context_options on_one_thread(const kva::Context& like) {
  auto options = kva::make<kva_context_options>();
  options.variant = like.info().variant;
  options.threads = 1;
  return options;
}

}  // namespace

ExactTokens::ExactTokens(const Host& host, const kva::Context& context, int64_t latest_tokens)
    : host_(host),
      context_(context),
      one_thread_(on_one_thread(context)),
      retention_(latest_tokens) {}

void ExactTokens::forget_old_layers() noexcept {
  constexpr int64_t kMostNodes = 4096;  // many times any model's layers
  drop_unfinished();
  std::erase_if(layers_, [&](const auto& entry) {
    return nodes_prepared_ - entry.second.last_use > kMostNodes;
  });
}

std::pair<LayerCopies*, ExactTokens::Writes> ExactTokens::prepare(Graph* graph, int begin,
                                                                  int index) {
  ++nodes_prepared_;
  const std::optional<CacheLayer> cache = quantized_cache_of(host_, *host_.node_at(graph, index));
  if (!cache) return {};
  Writes writes;
  for (const CacheSide& side : cache->sides()) {
    if (const std::optional<int> node = find_write(host_, graph, begin, index, side))
      writes.nodes[writes.count++] = *node;
  }
  // A layer may read another's cache, and write nothing.
  if (writes.count != cache->sides().size()) {
    if (!layers_.contains(*cache)) return {};
    writes = {};
  }
  const int64_t bytes = SlotLayout(*cache).bytes;
  SlotPool& pool = pools_.try_emplace(bytes, bytes).first->second;
  Layer& layer = layers_.try_emplace(*cache, *cache, pool).first->second;
  layer.last_use = nodes_prepared_;
  return {&layer.copies, writes};
}

std::string ExactTokens::description() const {
  if (layers_.empty()) return "";
  int64_t token_bytes = 0;
  for (const auto& [cache, layer] : layers_) token_bytes += SlotLayout(cache).bytes;
  const int64_t bytes = (Retention::kFirstTokens + retention_.latest_tokens()) * token_bytes;
  std::array<char, 128> words{};
  std::snprintf(words.data(), words.size(),
                "the first %" PRId64 " and latest %" PRId64
                " tokens stay exact, in %.1f MiB for each sequence",
                Retention::kFirstTokens, retention_.latest_tokens(),
                static_cast<double>(bytes) / (1 << 20));
  return words.data();
}

void ExactTokens::drop_unfinished() noexcept {
  const auto [copies, count, side] = std::exchange(unfinished_, {});
  if (copies == nullptr) return;
  for (Copy& copy : std::span(copies->all).last(count)) copy.is_usable = false;
  copies->drop_if([](const Copy& copy) { return !copy.is_usable; });
}

void ExactTokens::copy(LayerCopies& copies, size_t side, const Tensor& write,
                       HostThreads& threads) noexcept {
  const Tensor& rows = *write.sources[0];
  const auto count = static_cast<size_t>(rows.extents[1]);
  const bool is_second =
      unfinished_.copies == &copies && unfinished_.count == count && unfinished_.side != side;
  if (is_second) {
    unfinished_ = {};
  } else {
    drop_unfinished();
    try {
      copies.add(write);
    } catch (const std::bad_alloc&) {
      return say_once("there is no memory for more exact tokens; see KVATTN_EXACT_TOKENS");
    }
    if (copies.cache.sides().size() == 2) unfinished_ = {&copies, count, side};
  }
  const std::span<Copy> added = std::span(copies.all).last(count);
  threads.split(rows.extents[1], kValuesPerThread / rows.extents[0], [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const auto* values = static_cast<const std::byte*>(rows.data) + row * rows.strides[1];
      Copy& copy = added[row];
      copy.is_usable =
          copy.is_usable && copy.cell == cell_written(write, row) &&
          copies.fill(host_, context_, copy, side, reinterpret_cast<const float*>(values));
    }
  });
}

kva_status ExactTokens::attend(LayerCopies& copies, const kva_attention& call,
                               const kva_launch& launch, bool last, HostThreads& threads) {
  drop_unfinished();
  std::optional<kva_status> status;
  while (!status) {
    keys_.find(copies, call, threads);
    status = keys_.empty() ? kva_attend(context_.get(), &call, &launch)
                           : attend_in_parts(copies, call, launch, threads);
  }
  if (last) retention_.apply(copies, keys_);
  return *status;
}

std::optional<kva_status> ExactTokens::attend_in_parts(LayerCopies& copies,
                                                       const kva_attention& call,
                                                       const kva_launch& launch,
                                                       HostThreads& threads) {
  const kva::Shape scalars{call.q.batches, call.q.heads, call.q.tokens};
  const int64_t rows = scalars.batches * scalars.heads * scalars.tokens;
  const int64_t size = call.output.size;
  if (std::ssize(results_) < rows * (size + 2)) results_.resize(rows * (size + 2));
  kva_attention exact = keys_.call_on(copies);
  exact.output = kva::tensor(results_.data(), KVA_FORMAT_F32,
                             {scalars.batches, scalars.heads, scalars.tokens, size});
  exact.log_sum_exp = kva::tensor(&results_[rows * size], KVA_FORMAT_F32, scalars);
  kva_attention rest = call;
  rest.log_sum_exp = kva::tensor(&results_[rows * (size + 1)], KVA_FORMAT_F32, scalars);

  std::optional<kva_status> status;
  kva_status of_rest = KVA_OK;
  const auto attend_to_rest = [&] { of_rest = kva_attend(context_.get(), &rest, &launch); };
  keys_.set_hidden(true, threads);
  if (is_for_one_thread(keys_, threads)) {
    const auto attend_to_copies = [&] {
      if (copies.check(copies.all)) status = kva_attend(one_thread_.get(), &exact, nullptr);
    };
    threads.overlap(attend_to_copies, attend_to_rest);
  } else if (check_on_all_threads(copies, threads)) {
    status = kva_attend(context_.get(), &exact, &launch);
    if (status == KVA_OK) attend_to_rest();
  }
  keys_.set_hidden(false, threads);
  if (of_rest != KVA_OK) return of_rest;
  return status == KVA_OK ? merge(context_, rest, exact, threads) : status;
}

}  // namespace kvattn::ggml
