#include "backends/cpu/streamer.h"

namespace kvattn::cpu {
namespace {

// Rounding Q to int16 moves a logit by about 0.3 * |K| * scale * (one step of Q). Where that
// product passes this limit, the row scores the tile again in f32.
constexpr float kMaxStepProduct = 0.03F;

void pad_tokens(const std::byte** tokens, int count) {
  std::fill(tokens + count, tokens + round_up(count, kGroup), tokens[count - 1]);
}

// `starts` has room for the tile's keys, and must last as long as the result.
Lookahead lookahead_of(const Problem& problem, const View& cache, const RowBlock& block, Range tile,
                       const std::byte** starts) {
  // The two ends are enough to guess by: a wrong guess costs only time.
  problem.locate(cache, block.batch, {tile.begin, tile.begin + 1}, starts);
  problem.locate(cache, block.batch, {tile.end - 1, tile.end}, starts + 1);
  const bool is_scattered = starts[1] - starts[0] != (tile.size() - 1) * cache.token_stride;
  if (is_scattered) problem.locate(cache, block.batch, tile, starts);

  const int64_t offset = problem.head_offset(cache, block.groups.begin * problem.group_size);
  const int64_t row = cache.row_bytes();
  const bool by_head = cache.token_stride == row && !is_scattered;
  const int64_t run = row * (by_head                    ? tile.size()
                             : cache.head_stride == row ? block.groups.size()
                                                        : 1);
  const int64_t stride = by_head || is_scattered ? cache.head_stride : cache.token_stride;
  return Lookahead({starts, is_scattered ? static_cast<int>(tile.size()) : 1, offset, stride, run});
}

}  // namespace

Route route_of(const Problem& problem, const Kernels& kernels, const View& cache) {
  if (cache.format->is_float()) return cache.size % kernels.lanes == 0 ? Route::f32 : Route::staged;
  return kernels.of(*cache.format).score != nullptr && !problem.exact ? Route::integer
                                                                      : Route::staged;
}

Streamer::Streamer(const Problem& problem, const Kernels& kernels, int64_t most_rows, Arena& arena)
    : problem_(problem),
      kernels_(kernels),
      masking_(problem, kernels),
      key_route_(route_of(problem, kernels, problem.k)),
      value_route_(route_of(problem, kernels, problem.v)),
      key_size_(padded_size(problem.k.size)),
      value_size_(padded_size(problem.v.size)),
      queries_(arena.take<float>(most_rows * key_size_)),
      terms_(arena.take<RowTerms>(most_rows)),
      run_terms_(arena.take<RowTerms>(most_rows)),
      masks_(arena.take<MaskRow>(most_rows)),
      runs_(arena.take<Run>(most_rows)),
      scores_(arena.take<float>(most_rows * kStreamKeys)),
      keep_(arena.take<float>(most_rows)),
      row_(arena.take<float>(key_size_)),
      staged_(arena.take<float>(int64_t{kStreamKeys} *
                                (std::max(key_size_, value_size_) + kGroup / 2))) {}

void Streamer::begin(const RowBlock& block, const PartialRows& into) {
  into_ = into;
  saw_keys_ = false;
  if (block == block_) return;
  block_ = block;
  has_queries_ = false;
  const Sequence sequence = problem_.sequence(block.batch);
  for (int64_t row = 0; row < block.size(); ++row)
    masks_[row] = masking_.row(sequence, block.at(problem_, row));
}

void Streamer::load_queries() {
  const FormatKernels& format = kernels_.of(*problem_.k.format);
  for (int64_t row = 0; row < block_.size(); ++row) {
    const RowIndex at = block_.at(problem_, row);
    float* query = queries_ + row * key_size_;
    terms_[row] = {problem_.scale, problem_.logit_offsets ? problem_.logit_offsets.scalar(at) : 0,
                   static_cast<float>(problem_.slope(at.head))};
    if (key_route_ == Route::integer) {
      load_query(problem_, kernels_, at, format.score_order, row_);
      terms_[row].factor *= format.quantize_query(row_, key_size_, query);
    } else {
      load_query(problem_, kernels_, at, format.order, query);
    }
  }
}

void Streamer::look_ahead(const RowBlock& block, Range tile) {
  ahead_ = {lookahead_of(problem_, problem_.k, block, tile, next_tokens_[0].data()),
            lookahead_of(problem_, problem_.v, block, tile, next_tokens_[1].data())};
  has_lookahead_ = true;
}

void Streamer::find_runs(int64_t group, Range tile) {
  const MaskRow* masks = masks_ + group * block_.rows.size();
  run_count_ = 0;
  for (int64_t row = 0, end = 0; row < block_.rows.size(); row = end) {
    for (end = row + 1; end < block_.rows.size() && masks[end] == masks[row];) ++end;
    const Coverage coverage = masking_.coverage({masks + row, 1}, tile);
    if (coverage == Coverage::hidden) continue;
    Run* last = run_count_ > 0 ? &runs_[run_count_ - 1] : nullptr;
    if (last != nullptr && coverage == Coverage::open && last->coverage == coverage &&
        last->rows.end == row) {
      last->rows.end = end;
    } else {
      runs_[run_count_++] = {{row, end}, coverage, masks[row]};
    }
  }
}

// Lists the keys that a mixed run sees, with their bias, and returns how many there are.
int Streamer::select_keys(const Run& run, Range tile) {
  masking_.fill_bias(run.mask, tile, std::span(bias_).first(round_up(tile.size(), 64)));
  int count = 0;
  for (int first = 0; first < tile.size(); first += 64) {
    for (uint64_t bits = kernels_.visible_bits(&bias_[first]); bits != 0;
         bits &= bits - 1, ++count) {
      const int key = first + std::countr_zero(bits);
      bias_[count] = bias_[key];
      selected_tokens_[0][count] = tile_tokens_[0][key];
      selected_tokens_[1][count] = tile_tokens_[1][key];
    }
  }
  if (count == 0) return 0;
  for (Tokens& tokens : selected_tokens_) pad_tokens(tokens.data(), count);
  return count;
}

void Streamer::fold_tile(Range tile) {
  const bool masks_differ = problem_.mask && problem_.mask.heads > 1;
  bool located = false;
  const Run* selected = nullptr;  // whose keys are listed, with `count`
  int count = 0;
  for (int64_t group = 0; group < block_.groups.size(); ++group) {
    if (group == 0 || masks_differ) {
      find_runs(group, tile);
      selected = nullptr;
    }
    for (const Run& run : std::span(runs_, run_count_)) {
      if (!std::exchange(located, true)) {
        problem_.locate(problem_.k, block_.batch, tile, tile_tokens_[0].data());
        problem_.locate(problem_.v, block_.batch, tile, tile_tokens_[1].data());
        for (Tokens& tokens : tile_tokens_)
          pad_tokens(tokens.data(), static_cast<int>(tile.size()));
      }
      if (run.coverage == Coverage::open) {
        fold_run(group, run, static_cast<int>(tile.size()));
        continue;
      }
      if (std::exchange(selected, &run) != &run) count = select_keys(run, tile);
      if (count > 0) fold_run(group, run, count);
    }
  }
  has_lookahead_ = false;
}

CacheRows Streamer::stage(const View& cache, CacheRows rows) {
  const int padded = padded_size(cache.size);
  for (int key = 0; key < rows.count; ++key) {
    float* row =
        staged_ + key * (padded + kGroup / 2);  // the spare line spreads rows over cache sets
    if (rows.ahead != nullptr) rows.ahead->burst(cache.row_bytes());
    kernels_.of(*cache.format).to_floats(rows.tokens[key] + rows.head_offset, rows.size, row);
    staged_tokens_[key] = reinterpret_cast<const std::byte*>(row);
  }
  pad_tokens(staged_tokens_.data(), rows.count);
  return {staged_tokens_.data(), 0, rows.count,
          static_cast<int>(round_up(rows.size, kernels_.lanes)), nullptr};
}

void Streamer::score(const CacheRows& keys, Range rows) {
  const FormatKernels& format = kernels_.of(*problem_.k.format);
  const FormatKernels& floats = kernels_.of(formats::f32);
  const auto count = static_cast<int>(rows.size());
  const float* queries = queries_ + rows.begin * key_size_;
  std::copy_n(terms_ + rows.begin, count, run_terms_);
  if (key_route_ == Route::staged) {
    floats.score({stage(problem_.k, keys), count, queries, scores_});
    return;
  }
  const float key_length = format.score({keys, count, queries, scores_, staged_});
  if (key_route_ != Route::integer) return;
  CacheRows staged{};
  for (int row = 0; row < count; ++row) {
    if (std::abs(run_terms_[row].factor) * key_length <= kMaxStepProduct) continue;
    if (staged.tokens == nullptr)
      staged = stage(problem_.k, {keys.tokens, keys.head_offset, keys.count, keys.size, nullptr});
    load_query(problem_, kernels_, block_.at(problem_, rows.begin + row), format.order, row_);
    floats.score({staged, 1, row_, scores_ + row * kStreamKeys});
    run_terms_[row].factor = problem_.scale;
  }
}

void Streamer::fold_run(int64_t group, const Run& run, int count) {
  if (!std::exchange(has_queries_, true)) load_queries();
  if (!std::exchange(saw_keys_, true)) into_.clear(block_.size(), value_size_);

  const bool open = run.coverage == Coverage::open;
  const auto rows_of = [&](const View& cache, int side) {
    return CacheRows{
        (open ? tile_tokens_ : selected_tokens_)[side].data(),
        problem_.head_offset(cache, (block_.groups.begin + group) * problem_.group_size), count,
        static_cast<int>(cache.size), has_lookahead_ && &run == runs_ ? &ahead_[side] : nullptr};
  };
  const Range rows = run.rows.shifted(group * block_.rows.size());
  const auto row_count = static_cast<int>(rows.size());
  score(rows_of(problem_.k, 0), rows);
  kernels_.stream_softmax({scores_, row_count, count, run_terms_, problem_.softcap,
                           open ? nullptr : bias_.data(), into_.weights + rows.begin, keep_});
  const bool staged = value_route_ == Route::staged;
  const CacheRows values = rows_of(problem_.v, 1);
  kernels_.of(staged ? formats::f32 : *problem_.v.format)
      .accumulate({staged ? stage(problem_.v, values) : values, row_count, scores_, keep_,
                   into_.sums + rows.begin * value_size_});
}

}  // namespace kvattn::cpu
