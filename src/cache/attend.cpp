#include "cache/attend.h"

#include "core/error.h"
#include "core/job.h"

namespace kvattn::cache {
namespace {

// The block table counts distances between pages in these. Every page is aligned to one.
constexpr int64_t kTableUnit = 16;
// Rotated queries and outputs need room, so a long prompt goes in steps. A GPU needs longer ones to
// keep all its cores busy.
constexpr int64_t kHostStepQueries = 256;
constexpr int64_t kGpuStepQueries = 1024;
// One table for sequences of very different lengths would be mostly padding. So a batch is cut
// into parts, whose tables are small or in proportion to the batch's pages.
constexpr int64_t kSmallTableEntries = 4096;
constexpr int64_t kTableEntriesPerPage = 4;

View batches_of(View view, Range batches) {
  if (view.data != nullptr) view.data = view.row({batches.begin, 0, 0});
  if (view) view.batches = batches.size();
  return view;
}

void require_left_to_the_cache(const kva_attention& attention) {
  const auto absent = [](const char* name, int32_t kind, const kva_buffer& data) {
    require(kind == 0 && data.handle == nullptr, name,
            " is given, but the cache supplies it; leave it zeroed");
  };
  absent("k", attention.k.format, attention.k.data);
  absent("v", attention.v.format, attention.v.data);
  absent("logit_offsets", attention.logit_offsets.format, attention.logit_offsets.data);
  absent("key_lengths", attention.key_lengths.type, attention.key_lengths.data);
  absent("key_positions", attention.key_positions.type, attention.key_positions.data);
  absent("block_table", attention.block_table.type, attention.block_table.data);
  absent("key_rows", attention.key_rows.type, attention.key_rows.data);
  absent("query_starts", attention.query_starts.type, attention.query_starts.data);
}

}  // namespace

Attend::Attend(Cache& cache, const kva_cache_batch& batch, const kva_attention& attention,
               Handles handles, int threads)
    : scratch_(cache.scratch()),
      threads_(threads),
      step_queries_(handles.memory == KVA_MEMORY_HOST ? kHostStepQueries : kGpuStepQueries),
      given_{.q = view_of("q", attention.q, handles)},
      batch_(cache.batch(batch, given_.q)),
      layer_(batch_.layer) {
  validate(attention, handles);
  // A plan may be made before the append that chooses the mean.
  const bool has_mean = handles.required ? !layer_.mean.empty() : layer_.wants_mean;
  needs_offsets_ = has_mean && (given_.softcap != 0 || given_.sinks || given_.log_sum_exp);
  lay_out_indices();
  if (handles.required) scratch_.rows.reserve(room_bytes());
}

// Against stand-ins for K and V that have the sizes which the caller knows.
void Attend::validate(const kva_attention& attention, Handles handles) {
  require_left_to_the_cache(attention);
  kva_attention options = attention;
  int64_t longest = 0;
  int64_t most_queries = 0;
  for (int64_t i = 0; i < batch_.count; ++i) {
    longest = std::max(longest, batch_.history(i).length);
    most_queries = std::max(most_queries, batch_.tokens_of(i).size());
  }
  if (batch_.starts) options.max_queries = std::max<int64_t>(most_queries, 1);
  given_.k = {
      {batch_.count, layer_.heads, longest, layer_.keys.size}, "the cache's K", layer_.keys.format};
  given_.v = {{batch_.count, layer_.heads, longest, layer_.values.size},
              "the cache's V",
              layer_.values.format};
  given_.output = view_of("output", attention.output, handles);
  given_.log_sum_exp = optional_view_of("log_sum_exp", attention.log_sum_exp, handles);
  given_.mask = optional_view_of("mask", attention.mask, handles);
  given_.sinks = optional_view_of("sinks", attention.sinks, handles);
  given_.query_positions = optional_view_of("query_positions", attention.query_positions, {});
  given_.query_starts = batch_.starts;
  given_.query_positions.is_elsewhere = given_.query_starts.is_elsewhere =
      handles.memory != KVA_MEMORY_HOST;
  complete(given_, options);
  // The kernel for attention may never see these two, and the output's comes last.
  scratch_.backend.require_usable(given_.q);
  scratch_.backend.require_usable(given_.output);
  if (layer_.window != 0) given_.window_left = std::min(given_.window_left, layer_.window - 1);
  for (int64_t i = 0; i < batch_.count; ++i) {
    check_position("query_positions", i, first_position(i));
    check_ring(i);
  }
}

int64_t Attend::first_position(int64_t i) const {
  return given_.query_positions ? given_.query_positions[i]
                                : batch_.history(i).length - batch_.tokens_of(i).size();
}

void Attend::check_ring(int64_t i) const {
  const int64_t first = batch_.history(i).dropped * kPageTokens;
  require(
      first == 0 || batch_.tokens_of(i).empty() || first_position(i) - given_.window_left >= first,
      "the first query of sequence ", batch_.sequence(i), " is at position ", first_position(i),
      ", but the ring of layer ", batch_.layer_number, " has dropped the first ", first,
      " tokens; attend after each append");
}

// The table leaves out what a ring has dropped. A mask's columns can only be moved all alike.
int64_t Attend::skipped_pages(int64_t i) const {
  return given_.mask ? least_dropped_ : batch_.history(i).dropped;
}

int64_t Attend::table_keys(int64_t i) const {
  return batch_.history(i).length - skipped_pages(i) * kPageTokens;
}

Attend::Part Attend::part_from(int64_t first) const {
  // A mask with fewer batches repeats, so a part that starts within it must end with it.
  const int64_t period = std::max<int64_t>(given_.mask.batches, 1);
  const int64_t end = first % period == 0 ? batch_.count : round_up(first, period);
  Part part{.sequences = {first, first}};
  int64_t shortest = INT64_MAX;
  for (int64_t i = first; i < std::min(end, batch_.count); ++i) {
    const int64_t longest = std::max(part.longest, table_keys(i));
    if ((i + 1 - first) * ceil_div(longest, kPageTokens) > table_limit_) break;
    part.sequences.end = i + 1;
    part.longest = longest;
    shortest = std::min(shortest, table_keys(i));
  }
  const int64_t count = part.sequences.size();
  int64_t total = 0;
  const auto add = [&](bool is_needed, int64_t entries) {
    const int64_t begin = std::exchange(total, total + (is_needed ? entries : 0));
    return Range{begin, total};
  };
  part.table = add(true, count * ceil_div(part.longest, kPageTokens));
  part.lengths = add(shortest < part.longest, count);
  part.positions = add(given_.query_positions || step_count() > 1, count);
  part.starts = add(static_cast<bool>(batch_.starts), count + 1);
  return part;
}

void Attend::lay_out_indices() {
  for (int64_t i = 0; i < batch_.count; ++i)
    least_dropped_ = std::min(least_dropped_, batch_.history(i).dropped);
  int64_t pages = 0;
  for (int64_t i = 0; i < batch_.count; ++i) pages += ceil_div(table_keys(i), kPageTokens);
  table_limit_ = std::max(kTableEntriesPerPage * pages, kSmallTableEntries);
  int64_t most = 0;
  for (Part part; part.sequences.end < batch_.count;) {
    part = part_from(part.sequences.end);
    most = std::max(most, part.starts.end);
  }
  entries_ = scratch_.indices.resize(most);
}

void Attend::fill_indices(const Part& part, Range tokens) {
  std::ranges::fill(entries_.first(part.starts.end), 0);
  for (int64_t row = 0; row < part.sequences.size(); ++row) {
    const int64_t i = part.sequences.begin + row;
    const History& history = batch_.history(i);
    int64_t entry = row * ceil_div(part.longest, kPageTokens) + history.dropped - skipped_pages(i);
    for (const Page* page : history.pages)
      entries_[entry++] = layer_.pool.distance_to(*page) / kTableUnit;
    if (!part.lengths.empty()) entries_[part.lengths.begin + row] = table_keys(i);
    if (!part.positions.empty()) {
      entries_[part.positions.begin + row] =
          first_position(i) - skipped_pages(i) * kPageTokens + (batch_.starts ? 0 : tokens.begin);
    }
    if (!part.starts.empty())
      entries_[part.starts.begin + row + 1] = batch_.starts[i + 1] - tokens.begin;
  }
}

int64_t Attend::step_count() const {
  if (given_.q.batches * batch_.tokens.size() == 0) return 0;
  const bool is_plain = layer_.keys.is_plain() && layer_.values.is_plain();
  return is_plain || batch_.starts ? 1 : ceil_div(batch_.tokens.size(), step_queries_);
}

Range Attend::step_tokens(const Part& part, int64_t number) const {
  if (batch_.starts)
    return {batch_.starts[part.sequences.begin], batch_.starts[part.sequences.end]};
  return step_count() == 1 ? batch_.tokens : piece(number, step_queries_, batch_.tokens.size());
}

View Attend::rows_of(const View& view, const Part& part, Range tokens) const {
  return tokens_of(batch_.starts ? view : batches_of(view, part.sequences), tokens);
}

int64_t Attend::room_bytes() const {
  const int64_t floats = (layer_.keys.is_plain() ? 0 : layer_.keys.padded) +
                         (layer_.values.is_plain() ? 0 : layer_.values.padded) +
                         (needs_offsets_ ? 2 : 0);
  const Range tokens = step_tokens({.sequences = {0, batch_.count}}, 0);
  return checked_product("q", given_.q.batches * given_.q.heads * tokens.size(),
                         formats::f32.row_bytes(floats));
}

// Attention to the mean alone has scale * dot(Q, mean) as its log-sum-exp.
Problem Attend::offsets_of(const View& q, const View& spare, const View& offsets) const {
  Problem problem{.q = q, .k = layer_.mean_view(), .output = spare, .log_sum_exp = offsets};
  problem.k.batches = q.batches;
  problem.v = problem.k;
  problem.v.size = 1;
  complete(problem, {.scale = given_.scale, .precision = KVA_PRECISION_EXACT});
  return problem;
}

Attend::Step Attend::step(const Part& part, Range tokens) const {
  Step step{given_};
  Problem& main = step.main;
  for (View* view : {&main.q, &main.output, &main.log_sum_exp})
    *view = rows_of(*view, part, tokens);
  main.batches = part.sequences.size();
  main.queries = main.max_queries = std::min(main.queries, tokens.size());
  if (!batch_.starts) main.mask = tokens_of(main.mask, tokens);
  if (main.mask.batches > 1) {
    const int64_t first = part.sequences.begin % main.mask.batches;
    main.mask = batches_of(main.mask, {first, std::min(first + main.batches, main.mask.batches)});
  }
  if (main.mask.data != nullptr)
    main.mask.data += main.mask.format->row_bytes(least_dropped_ * kPageTokens);

  const View q = main.q;
  int64_t used = 0;
  const auto take = [&](const char* name, int64_t size) {
    View view = scratch_.rows.floats(name, {q.batches, q.heads, q.tokens, size}, used);
    used += view.rows() * view.row_bytes();
    if (batch_.starts) view.batch_stride = 0;
    return view;
  };
  if (!layer_.keys.is_plain()) main.q = take("q", layer_.keys.padded);
  if (!layer_.values.is_plain()) main.output = take("output", layer_.values.padded);
  if (needs_offsets_) {
    main.logit_offsets = take("logit_offsets", 1);
    step.offsets = offsets_of(q, take("output", 1), main.logit_offsets);
  }

  main.k = layer_.page_view("k", layer_.keys);
  main.v = layer_.page_view("v", layer_.values);
  main.k.batch_stride = main.v.batch_stride = kTableUnit;
  main.keys = part.longest;
  main.pages = layer_.pool.handles();
  main.has_sound_indices = true;
  const auto indices = [&](const char* name, Range entries) {
    return entries.empty() ? IndexView{} : scratch_.indices.view(name, entries);
  };
  main.block_table = indices("block_table", part.table);
  main.key_lengths = indices("key_lengths", part.lengths);
  main.query_positions = indices("query_positions", part.positions);
  main.query_starts = indices("query_starts", part.starts);
  return step;
}

Plan Attend::plan() const {
  Plan whole{.engine = "none"};
  int64_t bytes = 0;
  int64_t most_keys = -1;
  for (Part part; part.sequences.end < batch_.count;) {
    part = part_from(part.sequences.end);
    // All steps but the last are alike.
    for (int64_t number = step_count() - 1; number >= 0;
         number = std::min<int64_t>(number, 1) - 1) {
      const Range tokens = step_tokens(part, number);
      if (tokens.empty()) continue;
      const auto [main, offsets] = step(part, tokens);
      const Plan own = Job(scratch_.backend, main, threads_).plan();
      if (part.longest >= most_keys) whole = own;
      most_keys = std::max(most_keys, part.longest);
      bytes = std::max(bytes, own.workspace_bytes);
      if (needs_offsets_)
        bytes = std::max(bytes, Job(scratch_.backend, offsets, threads_).plan().workspace_bytes);
    }
  }
  whole.workspace_bytes = bytes;
  return whole;
}

Outcome Attend::run_step(const Part& part, Range tokens, const Execution& how) {
  const Backend& backend = scratch_.backend;
  const auto is_cancelled = [&](const Problem& problem) {
    return Job(backend, problem, threads_).run(how) == Outcome::cancelled;
  };
  fill_indices(part, tokens);
  scratch_.indices.upload(how.queue);
  const auto [main, offsets] = step(part, tokens);
  if (!layer_.keys.is_plain())
    backend.convert(rows_of(given_.q, part, tokens), main.q, {.rotation = layer_.keys.rotation},
                    {how.queue, how.cancellation});
  if ((needs_offsets_ && is_cancelled(offsets)) || is_cancelled(main)) return Outcome::cancelled;
  if (!layer_.values.is_plain()) {
    backend.convert(main.output, rows_of(given_.output, part, tokens),
                    {.rotation = layer_.values.rotation, .direction = Direction::inverse},
                    {how.queue, how.cancellation});
  }
  return Outcome::finished;
}

Outcome Attend::run(const Execution& how) {
  for (Part part; part.sequences.end < batch_.count;) {
    part = part_from(part.sequences.end);
    for (int64_t number = 0; number < step_count(); ++number) {
      const Range tokens = step_tokens(part, number);
      if (!tokens.empty() && run_step(part, tokens, how) == Outcome::cancelled)
        return Outcome::cancelled;
    }
  }
  return Outcome::finished;
}

}  // namespace kvattn::cache
