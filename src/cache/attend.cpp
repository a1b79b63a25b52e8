#include "cache/attend.h"

#include "cache/observe.h"
#include "cache/seal.h"
#include "core/error.h"
#include "core/job.h"

namespace kvattn::cache {
namespace {

// Rotated queries and partial results need room, so a long prompt goes in steps. A GPU needs longer
// ones to keep all its cores busy.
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

constexpr std::array kSegments{kBeforeFirst, kFirst, kSealed, kOpen};

// Waking other threads takes longer than a call with so few multiplications, which is some 5 us.
// Listed rows cost far more to decode than to multiply.
int threads_for(const Problem& problem, int threads) {
  constexpr int64_t kMostMultiplications = 1 << 18;
  const bool is_tiny =
      problem.listed_rows == nullptr &&
      problem.q.rows() * problem.keys <= kMostMultiplications / (problem.k.size + problem.v.size);
  return is_tiny ? 1 : threads;
}

// The open segment has the sinks, and writes the zeros of a query that sees nothing.
bool is_called(const SegmentTable& table, Segment segment) {
  return segment == kOpen || table.longest() > 0;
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
  absent("query_starts", attention.query_starts.type, attention.query_starts.data);
}

}  // namespace

Attend::Attend(Cache& cache, const kva_cache_batch& batch, const kva_attention& attention,
               Handles handles, int threads, bool seals)
    : cache_(cache),
      scratch_(cache.scratch()),
      threads_(threads),
      seals_(seals),
      given_{.q = view_of("q", attention.q, handles)},
      batch_(cache.batch(batch, given_.q)),
      layer_(batch_.layer),
      step_queries_(handles.memory == KVA_MEMORY_HOST ? kHostStepQueries : kGpuStepQueries) {
  validate(attention, handles);
  for (int64_t i = 0; i < batch_.count; ++i)
    table_limit_ += kTableEntriesPerPage * std::ssize(batch_.history(i).slots);
  table_limit_ = std::max(table_limit_, kSmallTableEntries);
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
  const auto stand_in = [&](const char* name, const Side& side) {
    return View{{batch_.count, layer_.heads, longest, side.size}, name, side.format};
  };
  given_.k = stand_in("the cache's K", layer_.sealed.keys);
  given_.v = stand_in("the cache's V", layer_.sealed.values);
  given_.output = view_of("output", attention.output, handles);
  given_.log_sum_exp = optional_view_of("log_sum_exp", attention.log_sum_exp, handles);
  given_.mask = optional_view_of("mask", attention.mask, handles);
  given_.sinks = optional_view_of("sinks", attention.sinks, handles);
  given_.query_positions = optional_view_of("query_positions", attention.query_positions, {});
  given_.key_rows = RowLists::view_of(attention, handles);
  given_.query_starts = batch_.starts;
  given_.query_positions.is_elsewhere = given_.query_starts.is_elsewhere =
      handles.memory != KVA_MEMORY_HOST;
  complete(given_, options);
  // The kernel for attention may never see these two, and the output's comes last.
  scratch_.backend.require_usable(given_.q);
  scratch_.backend.require_usable(given_.output);
  if (given_.key_rows) {
    if (handles.required) lists_.check_entries(given_);
    return;
  }
  if (const int64_t window = layer_.description.window; window != 0)
    given_.window_left = std::min(given_.window_left, window - 1);
  for (int64_t i = 0; i < batch_.count; ++i) {
    check_position("query_positions", i, first_position(batch_, given_, i));
    check_ring(i);
  }
}

void Attend::check_ring(int64_t i) const {
  const int64_t first = batch_.history(i).held().begin;
  const int64_t position = first_position(batch_, given_, i);
  require(first == 0 || batch_.tokens_of(i).empty() || position - given_.window_left >= first,
          "the first query of sequence ", batch_.sequence(i), " is at position ", position,
          ", but the ring of layer ", batch_.layer_number, " has dropped the first ", first,
          " tokens; attend after each append");
}

// Plain open pages alone need no room, and so no steps. A sequence's bits depend on its steps.
int64_t Attend::queries_per_step(int64_t i) const {
  const History& history = batch_.history(i);
  const bool is_plain = layout_for(kOpen).keys.is_plain() && layout_for(kOpen).values.is_plain();
  if (!layer_.seals || given_.key_rows) return is_plain ? kMaxPosition : step_queries_;
  const bool is_open = history.sealed.end == 0 && due_for(first_position(batch_, given_, i)) == 0;
  return is_plain && is_open && batch_.tokens_of(i).size() > step_queries_ ? kMaxPosition
                                                                           : step_queries_;
}

// It allows for the pages that the call has yet to seal.
Attend::Part Attend::part_from(int64_t first) const {
  // A mask with fewer batches repeats, so a part that starts within it must end with it.
  const int64_t period = std::max<int64_t>(given_.mask.batches, 1);
  const int64_t end = first % period == 0 ? batch_.count : round_up(first, period);
  Part part{{first, first},
            {{{layer_, kBeforeFirst}, {layer_, kFirst}, {layer_, kSealed}, {layer_, kOpen}}}};
  for (int64_t i = first; i < std::min(end, batch_.count); ++i) {
    const History& history = batch_.history(i);
    const int64_t queries = batch_.tokens_of(i).size();
    const int64_t position = std::min(first_position(batch_, given_, i), history.length - 1);
    Part longer = part;
    longer.sequences.end = i + 1;
    longer.most_queries = std::max(part.most_queries, queries);
    longer.step_queries = queries_per_step(i);
    // A ragged batch's long prompts take their steps alone.
    bool fits = longer.step_queries == part.step_queries &&
                (!batch_.starts || longer.most_queries <= part.step_queries);
    for (const Segment segment : kSegments) {
      if (given_.key_rows) break;
      SegmentTable& table = longer.tables[segment];
      table.add(keys_of(history, segment, queries == 0 ? 0 : due_for(position)));
      fits = fits && (i + 1 - first) * ceil_div(table.longest(), kPageTokens) <= table_limit_ &&
             (!given_.mask || table.mask_reach() <= given_.mask.size);
    }
    if (i > first && !fits) break;
    part = longer;
  }
  int64_t entries = 0;
  for (SegmentTable& table : part.tables) entries = table.lay_out(entries, given_.mask);
  part.starts = {entries, entries + (batch_.starts ? part.sequences.size() + 1 : 0)};
  return part;
}

template <class Visit>
void Attend::for_each_part(Visit visit) const {
  for (int64_t first = 0; first < batch_.count;) {
    const Part part = part_from(first);
    if (part.most_queries != 0) visit(part);
    first = part.sequences.end;
  }
}

int64_t Attend::step_count(const Part& part) {
  return ceil_div(part.most_queries, part.step_queries);
}

View Attend::rows_of(const View& view, const Part& part, Range tokens) const {
  return tokens_of(batch_.starts ? view : batches_of(view, part.sequences), tokens);
}

Attend::Step Attend::step_of(const Part& part, int64_t number) const {
  const Range all =
      batch_.starts ? Range{batch_.starts[part.sequences.begin], batch_.starts[part.sequences.end]}
                    : batch_.tokens;
  Step step{number * part.step_queries,
            step_count(part) == 1
                ? all
                : piece(number, part.step_queries, all.size()).shifted(all.begin)};
  const Shape rows = rows_of(given_.q, part, step.tokens);
  const auto take = [&](const char* name, int64_t size) {
    View view =
        scratch_.rows.floats(name, {rows.batches, rows.heads, rows.tokens, size}, step.bytes);
    step.bytes += round_up(checked_product("q", view.rows(), view.row_bytes()), 16);
    if (batch_.starts) view.batch_stride = 0;
    return view;
  };
  for (const Segment segment : kSegments)
    step.merges = step.merges || (segment != kOpen && is_called(part.tables[segment], segment));
  for (const Segment segment : kSegments) {
    if (!is_called(part.tables[segment], segment)) continue;
    // Of K's two layouts, one is plain or they are the same.
    const PageLayout& layout = layout_for(segment);
    if (!layout.keys.is_plain() && !step.rotated_q) step.rotated_q = take("q", layout.keys.padded);
    if (step.merges || !layout.values.is_plain())
      step.outputs[segment] = take("output", layout.values.padded);
    if (step.merges) step.log_sum_exps[segment] = take("log_sum_exp", 1);
  }
  return step;
}

Problem Attend::problem_of(const Part& part, const Step& step, Segment segment) const {
  Problem problem = given_;
  for (View* view : {&problem.q, &problem.output, &problem.log_sum_exp})
    *view = rows_of(*view, part, step.tokens);
  problem.batches = part.sequences.size();
  problem.queries = problem.max_queries = std::min(part.most_queries, step.tokens.size());
  problem.mask = tokens_of(problem.mask, Range{0, problem.queries}.shifted(step.first_query));
  if (problem.mask.batches > 1) {
    const int64_t first = part.sequences.begin % problem.mask.batches;
    const int64_t end = std::min(first + problem.batches, problem.mask.batches);
    problem.mask = batches_of(problem.mask, {first, end});
  }
  if (given_.key_rows) {
    lists_.describe(part.sequences, problem);
  } else {
    part.tables[segment].describe(scratch_, problem);
  }
  if (batch_.starts) problem.query_starts = scratch_.indices.view("query_starts", part.starts);
  if (step.rotated_q && !layout_for(segment).keys.is_plain()) problem.q = step.rotated_q;
  if (step.outputs[segment]) problem.output = step.outputs[segment];
  if (step.merges) problem.log_sum_exp = step.log_sum_exps[segment];
  if (segment != kOpen) problem.sinks = {};
  return problem;
}

// Those of both kinds of page, whichever the sequences have so far.
template <class Visit>
void Attend::for_each_kind_of_call(Visit visit) const {
  const Segment named = layer_.seals && !given_.key_rows ? kSealed : kOpen;
  for_each_part([&](const Part& part) {
    // All steps but the last are alike.
    for (int64_t number = step_count(part) - 1; number >= 0;
         number = std::min<int64_t>(number, 1) - 1) {
      const Step step = step_of(part, number);
      for (int segment = named; segment <= kOpen; ++segment)
        visit(problem_of(part, step, static_cast<Segment>(segment)), segment == named);
    }
  });
}

// For all threads, even in a tiny call, so that it serves any number of keys.
int64_t Attend::workspace_bytes() const {
  int64_t bytes = 0;
  for_each_kind_of_call([&](const Problem& problem, bool /*is_named*/) {
    bytes = std::max(bytes, Job(scratch_.backend, problem, threads_).plan().workspace_bytes);
  });
  return bytes;
}

Plan Attend::plan() const {
  Plan whole{.engine = "none"};
  int64_t most_keys = -1;
  for_each_kind_of_call([&](const Problem& problem, bool is_named) {
    if (!is_named || problem.keys < most_keys) return;
    whole = Job(scratch_.backend, problem, threads_for(problem, threads_)).plan();
    most_keys = problem.keys;
  });
  whole.workspace_bytes = workspace_bytes();
  return whole;
}

void Attend::upload_indices(const Part& part, const Step& step, void* queue) {
  const std::span<int64_t> entries = scratch_.indices.resize(part.starts.end);
  std::ranges::fill(entries, 0);
  for (int64_t row = 0; row < part.sequences.size(); ++row) {
    const int64_t i = part.sequences.begin + row;
    const int64_t position = first_position(batch_, given_, i) + step.first_query;
    for (const SegmentTable& table : part.tables) {
      if (!given_.key_rows) table.fill(entries, row, batch_.history(i), position);
    }
    if (batch_.starts) {
      entries[part.starts.begin + row + 1] =
          std::min(batch_.starts[i + 1], step.tokens.end) - step.tokens.begin;
    }
  }
  scratch_.indices.upload(queue);
}

void Attend::merge(const Part& part, const Step& step, const RowLaunch& how) const {
  std::array<kva_tensor, kSegmentCount> outputs{};
  std::array<kva_tensor, kSegmentCount> log_sum_exps{};
  kva_partials partials{.outputs = outputs.data(), .log_sum_exps = log_sum_exps.data()};
  for (const Segment segment : kSegments) {
    if (!step.outputs[segment]) continue;
    outputs[partials.count] = scratch_.rows.tensor_of(step.outputs[segment]);
    outputs[partials.count].size = given_.output.size;
    log_sum_exps[partials.count++] = scratch_.rows.tensor_of(step.log_sum_exps[segment]);
  }
  const View output = rows_of(given_.output, part, step.tokens);
  const View log_sum_exp = rows_of(given_.log_sum_exp, part, step.tokens);
  const View no_sinks;
  scratch_.backend.merge({partials, scratch_.backend.handles()}, {output, log_sum_exp, no_sinks},
                         how);
}

Outcome Attend::run_step(const Part& part, const Step& step, const Execution& how) {
  const Backend& backend = scratch_.backend;
  const RowLaunch row_launch{.queue = how.queue,
                             .cancellation = how.cancellation,
                             .threads = threads_,
                             .refusal = how.refusal};
  upload_indices(part, step, how.queue);
  lists_.select(part.sequences);
  if (step.rotated_q) {
    backend.convert(rows_of(given_.q, part, step.tokens), step.rotated_q,
                    {.rotation = layer_.sealed.keys.rotation}, row_launch);
  }
  for (const Segment segment : kSegments) {
    if (!is_called(part.tables[segment], segment)) continue;
    const Problem problem = problem_of(part, step, segment);
    const Job job(backend, problem, threads_for(problem, threads_));
    if (job.run(how) == Outcome::cancelled) return Outcome::cancelled;
    const Side& values = layout_for(segment).values;
    if (step.merges ? values.rotation == 0 : values.is_plain()) continue;
    backend.convert(problem.output,
                    step.merges ? problem.output : rows_of(given_.output, part, step.tokens),
                    {values.rotation, Direction::inverse}, row_launch);
  }
  if (step.merges) merge(part, step, row_launch);
  return Outcome::finished;
}

bool Attend::observe(const Execution& how) {
  const auto first_ends = [&] {
    int64_t sum = 0;
    for (int64_t i = 0; i < batch_.count; ++i) sum += batch_.history(i).sealed.first.end;
    return sum;
  };
  const int64_t before = first_ends();
  if (given_.q.rows() != 0) cache::observe(cache_, batch_, given_, {how.queue, how.cancellation});
  return first_ends() != before;
}

void Attend::make_room() {
  scratch_.open_handles(layer_);
  for_each_part([&](const Part& part) {
    scratch_.rows.reserve(step_of(part, 0).bytes);
    scratch_.indices.resize(part.starts.end);
  });
}

void Attend::prepare(const TrialAppend* trial, const RowLaunch& how) {
  if (given_.q.rows() == 0) return;
  for (int64_t i = 0; i < batch_.count; ++i) {
    if (batch_.tokens_of(i).empty()) continue;
    History& history = batch_.history(i);
    const int64_t stored = trial != nullptr ? trial->stored(history) : history.length;
    seal(cache_, batch_.layer, history, std::min(first_position(batch_, given_, i), stored), how);
  }
  cache_.journal().prepare(observed_mask_entries(cache_, batch_, given_));
  make_room();
  for_each_part([&](const Part& part) {
    for (const int64_t number : {int64_t{0}, step_count(part) - 1}) {
      const Step step = step_of(part, number);
      for (const Segment segment : kSegments) {
        if (!is_called(part.tables[segment], segment)) continue;
        const Problem problem = problem_of(part, step, segment);
        Job(scratch_.backend, problem, threads_).prepare();
      }
    }
  });
}

Outcome Attend::run(const Execution& given) {
  if (given_.q.rows() == 0) return Outcome::finished;
  make_room();  // ahead of the first step, so that no output is written if memory runs out
  scratch_.has_queued_work |= !scratch_.is_recording;
  Execution how = given;
  how.refusal = cache_.journal().refusal();
  Outcome outcome = Outcome::finished;
  for_each_part([&](const Part& part) {
    for (int64_t number = 0; number < step_count(part) && outcome == Outcome::finished; ++number)
      outcome = run_step(part, step_of(part, number), how);
  });
  return outcome;
}

}  // namespace kvattn::cache
