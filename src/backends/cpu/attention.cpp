#include "backends/cpu/attention.h"

#include "backends/cpu/interleaving.h"

namespace kvattn::cpu {
namespace {

// Rounding Q or K moves a logit, and the output's error is the square of that. Where an estimate
// for the worst key passes its limit, a row goes on to more bits: from one byte to two, and then to
// f32.
constexpr float kMaxByteError = 0.014F;
constexpr float kMaxShortError = 0.007F;

constexpr int64_t kFloatRows = 8;  // that are scored again at a time
constexpr int64_t kRowsAhead = 4;  // of Q and the output, to prefetch

template <bool Forward>
void reorder(Order order, float* values, int64_t size) {
  std::array<float, kMaxBlockValues> before;
  for (float* run = values; !order.empty() && run < values + size; run += order.size()) {
    std::copy_n(run, order.size(), before.data());
    for (size_t position = 0; position < order.size(); ++position)
      run[Forward ? position : order[position]] = before[Forward ? order[position] : position];
  }
}

Order order_of(const Pipeline& pipeline, const FormatKernels& format) {
  return pipeline.levels.block_values != 0 ? pipeline.order : format.order;
}

QueryLayout layout_of(const KeyPipeline& pipeline, int64_t size) {
  const int block = pipeline.levels.block_values;
  return {padded_size(size) / pipeline.word_values, block == 0 ? 1 : static_cast<int>(size / block),
          pipeline.word_values == 4 ? 2 : 1};
}

// Calls visit(Range) for runs of up to `most` chosen rows.
template <class IsChosen, class Visit>
void for_each_run(int64_t rows, int64_t most, IsChosen is_chosen, Visit visit) {
  for (int64_t begin = 0, end = 0; begin < rows; begin = std::max(end, begin + 1)) {
    for (end = begin; end < std::min(rows, begin + most) && is_chosen(end);) ++end;
    if (end > begin) visit(Range{begin, end});
  }
}

}  // namespace

BlockAttention::BlockAttention(const Tiling& tiling, Arena& arena)
    : tiling_(tiling),
      problem_(tiling.problem),
      kernels_(tiling.kernels),
      masking_(problem_, kernels_),
      tiles_(tiling, prefetcher_, arena),
      listed_(tiling, arena),
      layout_(layout_of(*tiling.keys, problem_.k.size)),
      float_layout_(layout_of(*tiling.float_keys, problem_.k.size)),
      value_size_(padded_size(problem_.v.size)),
      queries_(arena.take<float>(tiling.item_rows * layout_.row_stride())),
      terms_(arena.take<RowTerms>(tiling.item_rows)),
      masked_(arena.take<MaskedRows>(tiling.item_rows)),
      scores_(arena.take<float>(int64_t{kernels_.panel_rows} * kTileKeys)),
      bias_(arena.take<float>(int64_t{kernels_.panel_rows} * kTileKeys)),
      query_(arena.take<float>((1 + kFloatRows) * float_layout_.row_stride())),
      plain_queries_(
          arena.take<float>(problem_.key_means ? tiling.item_rows * float_layout_.words : 0)),
      mean_logits_(problem_.key_means ? arena.take<float>(tiling.item_rows) : nullptr) {}

Range BlockAttention::begin(const RowBlock& block, Range keys) {
  // Most masks serve all heads, and a worker takes the same rows for one group after another.
  const bool same_masks = block.batch == block_.batch && block.rows == block_.rows &&
                          keys == scanned_keys_ && problem_.mask.heads <= 1;
  has_queries_ = has_queries_ && block == block_;
  block_ = block;
  scanned_keys_ = keys;
  if (!same_masks) {
    const Sequence sequence = problem_.sequence(block.batch);
    masked_count_ = 0;
    MaskRow last;
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const MaskRow mask = masking_.row(sequence, block.at(problem_, row));
      if (const MaskRow before = std::exchange(last, mask); row == 0 || mask != before) {
        const MaskExtent extent = masking_.scan(mask, keys);
        const bool both_open =
            row > 0 && extent.open == keys && masked_[masked_count_ - 1].extent.open == keys;
        if (!both_open) masked_[masked_count_++] = {{row, row}, mask, extent};
      }
      ++masked_[masked_count_ - 1].rows.end;
    }
  }
  Range seen;
  for (const MaskedRows& masked : std::span(masked_, masked_count_))
    seen = seen.joined(masked.extent.visible);
  if (seen.empty()) return {};
  const int64_t step = tiling_.tile_keys;
  return keys.within({round_down(seen.begin, step), round_up(seen.end, step)});
}

void BlockAttention::begin_leaf(const PartialRows& into) {
  into_ = into;
  saw_keys_ = false;
}

QueryErrors BlockAttention::load_query(int64_t row, const KeyPipeline& pipeline, float* out) const {
  const auto size = static_cast<int>(problem_.q.size);
  kernels_.of(*problem_.q.format).to_floats(problem_.q.row(block_.at(problem_, row)), size, query_);
  reorder<true>(order_of(pipeline, kernels_.of(*problem_.k.format)), query_, size);
  return pipeline.quantize_query(pipeline, query_, padded_size(size), problem_.scale,
                                 layout_of(pipeline, size), out);
}

void BlockAttention::load_queries() {
  for (int64_t row = 0; row < block_.size(); ++row) {
    if (row + kRowsAhead < block_.size())
      prefetch_row(problem_.q.row(block_.at(problem_, row + kRowsAhead)), problem_.q.row_bytes());
    const RowIndex at = block_.at(problem_, row);
    terms_[row] = {problem_.logit_offsets ? problem_.logit_offsets.scalar(at) : 0,
                   static_cast<float>(problem_.slope(at.head)),
                   load_query(row, *tiling_.keys, queries_ + row * layout_.row_stride())};
    if (!problem_.key_means) continue;
    kernels_.of(*problem_.q.format)
        .to_floats(problem_.q.row(at), static_cast<int>(problem_.q.size),
                   plain_queries_ + row * float_layout_.words);
  }
  mean_page_ = -1;
}

void BlockAttention::follow_page(int64_t key) {
  if (std::exchange(mean_page_, key / kPageTokens) == key / kPageTokens) return;
  const int64_t rows = block_.rows.size();
  for (int64_t group = 0; group < block_.groups.size(); ++group) {
    const int64_t head = (block_.groups.begin + group) * problem_.group_size;
    kernels_.of(formats::f16)
        .to_floats(problem_.key_mean(block_.batch, head, key), static_cast<int>(problem_.k.size),
                   query_);
    kernels_.multiply_by_key(plain_queries_ + group * rows * float_layout_.words,
                             static_cast<int>(rows), float_layout_.words, query_, problem_.scale,
                             mean_logits_ + group * rows);
  }
}

void BlockAttention::prefetch(const RowBlock& block, Range tile) {
  if (problem_.listed_rows != nullptr) return;
  const auto runs_of = [&](const View& cache, Tokens& starts) -> Prefetcher::Runs {
    if (tile.empty()) return {};
    const int64_t first = problem_.head_offset(cache, block.groups.begin * problem_.group_size);
    const int64_t last = problem_.head_offset(cache, block.groups.end * problem_.group_size - 1);
    if (is_interleaved(problem_, cache)) {
      const auto blocks = static_cast<int>(ceil_div(tile.size(), kBlockKeys));
      problem_.locate(cache, block.batch, {tile.begin, tile.begin + 1}, starts.data());
      for (int i = 1; i < blocks; ++i) starts[i] = starts[i - 1] + kBlockKeys * cache.token_stride;
      return {starts.data(), blocks, first, last - first + cache.head_stride};
    }
    const int64_t bytes = last - first + cache.row_bytes();
    problem_.locate(cache, block.batch, tile, starts.data());
    // The two ends are enough to guess by: a wrong guess costs only time.
    const bool is_one_run = starts[tile.size() - 1] - starts[0] == (tile.size() - 1) * bytes;
    if (is_one_run) return {starts.data(), 1, first, tile.size() * bytes};
    return {starts.data(), static_cast<int>(tile.size()), first, bytes};
  };
  if (problem_.key_means && !tile.empty() && tile.begin % kPageTokens == 0) {
    for (int64_t group = block.groups.begin; group < block.groups.end; ++group) {
      prefetch_row(problem_.key_mean(block.batch, group * problem_.group_size, tile.begin),
                   problem_.key_means.row_bytes());
    }
  }
  const bool v_inside_k = problem_.v.data == problem_.k.data;
  prefetcher_.start(runs_of(problem_.k, next_tokens_[0]),
                    v_inside_k ? Prefetcher::Runs{} : runs_of(problem_.v, next_tokens_[1]));
}

void BlockAttention::attend(Range tile) {
  bool is_seen = false;
  for (MaskedRows& masked : std::span(masked_, masked_count_)) {
    masked.coverage = masking_.coverage(masked.mask, masked.extent, tile);
    if (masked.coverage == Coverage::open && tile.size() % kernels_.key_step != 0)
      masked.coverage = Coverage::mixed;
    is_seen = is_seen || masked.coverage != Coverage::hidden;
  }
  if (!is_seen) return;
  if (!std::exchange(has_queries_, true)) load_queries();
  if (!std::exchange(saw_keys_, true)) into_.clear(block_.size(), value_size_);
  if (problem_.key_means) follow_page(tile.begin);
  const bool is_listed = problem_.listed_rows != nullptr;
  for (int side = 0; !is_listed && side < 2; ++side) {
    const View& cache = side == 0 ? problem_.k : problem_.v;
    const Range keys = is_interleaved(problem_, cache) ? Range{tile.begin, tile.begin + 1} : tile;
    problem_.locate(cache, block_.batch, keys, tokens_[side].data());
  }
  for (int64_t group = 0; group < block_.groups.size(); ++group) {
    if (is_listed) {
      listed_.decode(block_.batch, block_.groups.begin + group, tile, tokens_[0].data(),
                     tokens_[1].data());
    }
    attend_group(group, tile);
  }
}

// Puts the rows that see the tile into panels.
void BlockAttention::attend_group(int64_t group, Range tile) {
  const auto start_tiles = [&] {
    tiles_.start(tokens_[0].data(), tokens_[1].data(), static_cast<int>(tile.size()),
                 block_.groups.begin + group, block_.rows.size());
  };
  start_tiles();
  Panel panel;
  const auto flush = [&] {
    if (!panel.rows.empty()) attend_panel(panel);
    panel.rows = panel.keys = {};
    panel.hides_keys = false;
  };
  for (const MaskedRows& masked : std::span(masked_, masked_count_)) {
    if (masked.coverage == Coverage::hidden) continue;
    for (Range left = masked.rows.shifted(group * block_.rows.size()); !left.empty();) {
      if (panel.rows.end != left.begin || panel.rows.size() == kernels_.panel_rows) flush();
      const Range rows = left.within({0, left.begin + kernels_.panel_rows - panel.rows.size()});
      left.begin = rows.end;
      float* bias = nullptr;
      Range keys{0, tile.size()};
      if (masked.coverage == Coverage::mixed) {
        bias = bias_ + panel.rows.size() * kTileKeys;
        const KeySet visible = masking_.fill_bias(masked.mask, tile, bias);
        keys = visible.range();
        if (keys.empty()) continue;
        // Where sequences are interleaved in one cache, each query sees few of a tile's keys.
        const bool has_rows =
            !is_interleaved(problem_, problem_.k) && !is_interleaved(problem_, problem_.v);
        if (tiling_.is_decode && has_rows && 2 * visible.count() <= keys.end) {
          flush();
          attend_gathered(group, rows, bias, visible);
          start_tiles();
          continue;
        }
        panel.hides_keys = panel.hides_keys || visible.count() < tile.size();
      }
      std::fill_n(&panel.bias[panel.rows.size()], rows.size(), bias);
      panel.rows = panel.rows.joined(rows);
      panel.keys = panel.keys.joined(
          {round_down(keys.begin, kernels_.key_step), round_up(keys.end, kernels_.key_step)});
    }
  }
  flush();
}

// Makes a tile of just the visible keys.
void BlockAttention::attend_gathered(int64_t group, Range rows, float* bias,
                                     const KeySet& visible) {
  int count = 0;
  visible.for_each([&](int key) {
    gathered_tokens_[0][count] = tokens_[0][key];
    gathered_tokens_[1][count] = tokens_[1][key];
    bias[count++] = bias[key];
  });
  std::fill(bias + count, bias + kTileKeys, kHidden);
  tiles_.start(gathered_tokens_[0].data(), gathered_tokens_[1].data(), count,
               block_.groups.begin + group, rows.size());
  Panel panel{rows, {0, round_up(count, kernels_.key_step)}};
  panel.bias.fill(bias);
  attend_panel(panel);
}

void BlockAttention::attend_panel(const Panel& panel) {
  const auto rows = static_cast<int>(panel.rows.size());
  score(panel);

  // 0 * NaN would carry a V row that is not finite to rows that do not see it. So it is zeroed, and
  // spoils just the rows that see it, through its score.
  const ValueOperand values = tiles_.values(panel.hides_keys);
  values.zeroed.for_each([&](int key) {
    for (int row = 0; row < rows; ++row) scores_[row * kTileKeys + key] = NAN;
  });
  // The softmax adds what the mean gives for nothing, but a cap must come after that.
  const float* mean_logits = mean_logits_ == nullptr ? nullptr : mean_logits_ + panel.rows.begin;
  const bool adds_now = mean_logits != nullptr && problem_.softcap != 0;
  for (int row = 0; row < rows; ++row) {
    const RowTerms& terms = terms_[panel.rows.begin + row];
    if (panel.bias[row] == nullptr && problem_.softcap == 0 && terms.offset == 0) continue;
    kernels_.finish_logits({scores_ + row * kTileKeys, panel.keys,
                            adds_now ? terms.offset + mean_logits[row] : terms.offset,
                            problem_.softcap, terms.slope, panel.bias[row]});
  }

  std::array<float, kMaxPanelRows> rescales;
  values.pipeline.softmax({scores_, panel.keys, rows, into_.states + panel.rows.begin,
                           rescales.data(), adds_now ? nullptr : mean_logits, prefetcher_});
  for (Range keys = panel.keys; !keys.empty(); rescales.fill(1)) {
    const int64_t end = round_up(keys.begin + 1, kShortTileKeys);
    const Range some = tiling_.has_byte_weights ? keys.within({0, end}) : keys;
    values.pipeline.accumulate({values.operand, values.pipeline.levels, some, rows, scores_,
                                rescales.data(), into_.sums + panel.rows.begin * value_size_,
                                prefetcher_});
    keys.begin = some.end;
  }
}

void BlockAttention::score(const Panel& panel) {
  const KeyOperand keys = tiles_.keys();
  keys.pipeline.score({keys.operand, panel.keys, static_cast<int>(panel.rows.size()),
                       queries_ + panel.rows.begin * layout_.row_stride(), layout_, false, scores_,
                       prefetcher_});
  if (keys.pipeline.noise != 0) refine_scores(panel);
}

void BlockAttention::refine_scores(const Panel& panel) {
  const int64_t rows = panel.rows.size();
  const auto is_within = [&](int64_t row, int plane, float limit) {
    const float error = terms_[panel.rows.begin + row].errors[plane];
    if (error * tiles_.greatest_key() <= limit) return true;
    const float* bias = panel.bias[row];  // a key that the row does not see must have no say
    return bias != nullptr &&
           error * kernels_.greatest_visible(tiles_.key_magnitudes(), bias, panel.keys) <= limit;
  };
  // What keys share moves all of a row's logits alike. That cancels in the softmax, but not against
  // a sink or in the log-sum-exp.
  const bool shift_shows = (problem_.sinks || problem_.log_sum_exp) && !problem_.key_means;
  const bool may_be_coarse =
      problem_.k.format->code_bits() < 8 && tiling_.averages_over(8) && !shift_shows;
  const auto needs_one_plane = [&](int64_t row) {
    return layout_.planes == 2 && may_be_coarse && is_within(row, 0, kMaxByteError);
  };
  const auto needs_floats = [&](int64_t row) {
    return !is_within(row, layout_.planes - 1, kMaxShortError);
  };

  if (layout_.planes == 2) {
    const auto needs_plane = [&](int64_t row) {
      return !needs_one_plane(row) && !needs_floats(row);
    };
    for_each_run(rows, rows, needs_plane, [&](Range run) {
      const float* first = queries_ + (panel.rows.begin + run.begin) * layout_.row_stride();
      tiling_.keys->score({tiles_.keys().operand, panel.keys, static_cast<int>(run.size()),
                           first + layout_.plane_stride(), layout_, true,
                           scores_ + run.begin * kTileKeys, prefetcher_});
    });
  }
  for_each_run(rows, kFloatRows, needs_floats, [&](Range run) {
    const KeyPipeline& floats = *tiling_.float_keys;
    const int stride = float_layout_.row_stride();
    for (int64_t row = run.begin; row < run.end; ++row)
      load_query(panel.rows.begin + row, floats, query_ + (1 + row - run.begin) * stride);
    floats.score({tiles_.float_keys(), panel.keys, static_cast<int>(run.size()), query_ + stride,
                  float_layout_, false, scores_ + run.begin * kTileKeys, prefetcher_});
  });
}

void BlockAttention::write_output(const RowBlock& block, const PartialRows& rows) const {
  const Order order = order_of(*tiling_.values, kernels_.of(*problem_.v.format));
  const Destination destination{problem_.output, problem_.log_sum_exp, problem_.sinks};
  for (int64_t row = 0; row < block.size(); ++row) {
    if (row + kRowsAhead < block.size()) {
      prefetch_row(problem_.output.row(block.at(problem_, row + kRowsAhead)),
                   problem_.output.row_bytes());
    }
    float* sums = rows.sums + row * value_size_;
    reorder<false>(order, sums, problem_.v.size);
    // How far a value that is not finite has spread depends on the panel, so all its row is NaN.
    const bool is_finite = std::isfinite(kernels_.greatest_magnitude(sums, value_size_));
    if (!is_finite) std::fill_n(sums, value_size_, NAN);
    destination.finish(block.at(problem_, row),
                       is_finite ? rows.states[row] : SoftmaxState{NAN, NAN}, sums);
  }
}

}  // namespace kvattn::cpu
