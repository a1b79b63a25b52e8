// The engine for many queries. An item is up to kMaxItemRows rows of one group, cut into panels.
// It walks the keys a tile at a time, and each decoded tile serves all its panels, so the format
// costs next to nothing. Panels and tiles lie at fixed places, so the size of items, which
// follows the thread count, cannot change a result.
#include "backends/cpu/masking.h"
#include "backends/cpu/tile.h"

namespace kvattn::cpu {
namespace prefill {
namespace {

constexpr int64_t kMaxItemRows = 512;
constexpr int64_t kMaxItemValues = kMaxItemRows * 512;  // rows times (Dk + Dv)

// Rounding Q and K to int16 moves a logit by about 1.8e-5 * scale * |Q| * |K|. Beyond this
// product the error would leave the accuracy table, and a panel scores the tile in f32 instead.
constexpr float kMaxInt16Product = 384;

bool uses_int16(const Problem& problem, const Kernels& kernels) {
  return kernels.score_int16 != nullptr && !problem.exact;
}

// Bytes add an error of about 1e-4, which is far below that of V in fewer than 8 bits. They serve
// only tiles whose scores are the logits.
bool uses_int8(const Problem& problem, const Kernels& kernels) {
  const Format& format = *problem.v.format;
  return kernels.values_int8.pack != nullptr && !problem.exact && !format.is_float() &&
         format.code_bits() < 8 && problem.softcap == 0 && !problem.logit_offsets &&
         problem.alibi_max_bias <= 0;
}

struct alignas(kCacheLine) Panel {
  PanelFloats peaks, totals, steps, offsets, slopes;
  Range rows;
  float greatest_step;
  bool has_float_queries;
  // The heads of a query mostly share a mask row, so each is kept once.
  std::array<MaskRow, kMaxPanelRows> masks;
  size_t mask_count;
  std::array<uint8_t, kMaxPanelRows> mask_of_lane;

  [[nodiscard]] std::span<const MaskRow> mask_rows() const { return {masks.data(), mask_count}; }
};

KeySet key_set(uint64_t low, uint64_t high) { return KeySet(high) << 64 | KeySet(low); }

bool all_alike(std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  return std::equal(bytes.begin() + sizeof(float), bytes.end(), bytes.begin());
}

// The part of a tile that a panel works on.
struct Sight {
  KeySet seen;  // by any of its rows
  int first = 0, count = 0;
  const float* bias = nullptr;
  bool all_or_nothing = true;  // for each row. Bytes need that: they lean on a whole tile's sum.
};

class Worker {  // NOLINT(clang-analyzer-optin.performance.Padding): one per thread
 public:
  Worker(const Problem& problem, const Kernels& kernels, int64_t rows, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        masking_(problem, kernels),
        tile_(problem, kernels, arena),
        int16_(uses_int16(problem, kernels)),
        int8_(uses_int8(problem, kernels)),
        lanes_(kernels.panel_rows()),
        key_size_(padded_size(problem.k.size)),
        value_size_(padded_size(problem.v.size)),
        memo_(rows / lanes_),
        panels_(arena.take<Panel>(rows / lanes_)),
        short_queries_(arena.take<float>(rows * key_size_ / 2)),
        sums_(arena.take<float>(rows * value_size_)),
        scores_(arena.take<float>(int64_t{kTileKeys} * lanes_)),
        bias_(arena.take<float>(int64_t{kTileKeys} * lanes_)),
        rows_(arena.take<float>(int64_t{std::max({key_size_, value_size_, kTileKeys})} * lanes_)),
        float_queries_(arena.take<float>(rows * key_size_)) {
    scales_.fill(problem.scale);
  }

  template <class Cancelled>
  void attend(int64_t batch, int64_t group, Range rows, Cancelled cancelled) {
    if (batch != batch_ || rows != item_rows_ || problem_.mask.heads > 1) memo_.forget();
    item_rows_ = rows;
    batch_ = batch;
    group_ = group;
    sequence_ = problem_.sequence(batch);
    const int64_t count = ceil_div(rows.size(), lanes_);
    for (int64_t i = 0; i < count; ++i) start(i, piece(i, lanes_, rows.size()).shifted(rows.begin));

    const Range keys{panels_[0].mask_rows().front().window.begin,
                     panels_[count - 1].mask_rows().back().window.end};
    for (int64_t index = keys.begin / kTileKeys; index * kTileKeys < keys.end; ++index) {
      if (cancelled()) return;
      visit_tile(index, count, keys.end);
    }
    for (int64_t i = 0; i < count; ++i) finish(i);
  }

 private:
  // Spare lanes repeat the last row.
  [[nodiscard]] RowIndex lane_row(const Panel& panel, int lane) const {
    return row_index(problem_, batch_, group_,
                     std::min(panel.rows.begin + lane, panel.rows.end - 1));
  }

  [[nodiscard]] float* sums_of(int64_t panel) const { return sums_ + panel * lanes_ * value_size_; }

  void start(int64_t index, Range rows) {
    Panel& panel = panels_[index];
    panel.rows = rows;
    panel.peaks.fill(kHidden);
    panel.totals.fill(0);
    panel.has_float_queries = false;
    panel.mask_count = 0;
    const int64_t query_bytes = problem_.q.row_bytes();
    for (int lane = 0; lane < lanes_; ++lane) {
      const RowIndex at = lane_row(panel, lane);
      prefetch_row(problem_.q.row(at), query_bytes);
      panel.offsets[lane] = problem_.logit_offsets ? problem_.logit_offsets.scalar(at) : 0;
      panel.slopes[lane] = static_cast<float>(problem_.slope(at.head));
      const MaskRow mask = masking_.row(sequence_, at);
      if (lane == 0 || mask != panel.mask_rows().back()) panel.masks[panel.mask_count++] = mask;
      panel.mask_of_lane[lane] = panel.mask_count - 1;
    }
    std::fill_n(sums_of(index), lanes_ * value_size_, 0.0F);
    if (int16_) quantize_queries(index);
  }

  void load_queries(const Panel& panel) {
    for (int lane = 0; lane < lanes_; ++lane) {
      load_query(problem_, kernels_, lane_row(panel, lane), kernels_.of(*problem_.k.format).order,
                 rows_ + lane * key_size_);
    }
  }

  void transpose_queries(int words, float* to) const {
    std::array<const void*, kMaxPanelRows> rows{};
    for (int lane = 0; lane < lanes_; ++lane) rows[lane] = rows_ + lane * key_size_;
    kernels_.rows_to_panel(rows.data(), words, to);
  }

  [[nodiscard]] float* short_queries(int64_t index) const {
    return short_queries_ + index * lanes_ * key_size_ / 2;
  }

  void quantize_queries(int64_t index) {
    Panel& panel = panels_[index];
    load_queries(panel);
    for (int lane = 0; lane < lanes_; lane += kernels_.lanes) {
      float* rows = rows_ + lane * key_size_;
      kernels_.quantize_rows(rows, key_size_, rows, key_size_, &panel.steps[lane]);
    }
    transpose_queries(key_size_ / 2, short_queries(index));
    const std::span steps(panel.steps.data(), lanes_);
    panel.greatest_step = std::ranges::max(steps) * std::abs(problem_.scale);
    for (float& step : steps) step *= problem_.scale;
  }

  const float* float_queries(int64_t index) {
    float* queries = float_queries_ + index * lanes_ * key_size_;
    if (!std::exchange(panels_[index].has_float_queries, true)) {
      load_queries(panels_[index]);
      transpose_queries(key_size_, queries);
    }
    return queries;
  }

  [[nodiscard]] Range keys_of(int64_t tile) const { return piece(tile, kTileKeys, sequence_.keys); }

  void visit_tile(int64_t tile, int64_t panels, int64_t keys_end) {
    tile_.move_to(batch_, group_ * problem_.group_size, keys_of(tile));
    const Range next = keys_of(tile + 1).within({0, keys_end});
    const int64_t share = ceil_div(next.size(), panels);
    for (int64_t i = 0; i < panels; ++i) {
      const Sight sight = look(i, tile);
      // Each panel prefetches the mask of the one after it, and its share of the next tile.
      errands_.clear();
      if (i + 1 < panels) {
        prefetch_mask(i + 1, tile);
      } else if (!next.empty()) {
        prefetch_mask(0, tile + 1);
      }
      if (sight.count == 0) {
        errands_.run(errands_.share(1));
        continue;
      }
      if (!next.empty()) tile_.prefetch(piece(i, share, next.size()).shifted(next.begin), errands_);
      fold_tile(i, sight);
    }
  }

  void prefetch_mask(int64_t panel, int64_t tile) {
    if (memo_.recall(tile, panel).value_or(Coverage::mixed) == Coverage::mixed)
      masking_.prefetch(panels_[panel].mask_rows(), keys_of(tile), errands_);
  }

  Sight look(int64_t index, int64_t tile_number) {
    const Panel& panel = panels_[index];
    const Range tile = keys_of(tile_number);
    const std::optional<Coverage> known = memo_.recall(tile_number, index);
    const Coverage coverage = known ? *known : masking_.coverage(panel.mask_rows(), tile);
    memo_.note(tile_number, index, coverage);
    if (coverage == Coverage::hidden) return {};
    const auto keys = static_cast<int>(tile.size());
    if (coverage == Coverage::open && keys % kKeyStep == 0)
      return {~KeySet() >> (kTileKeys - keys), 0, keys};

    static_assert(kTileKeys == 128);
    uint64_t low = 0;
    uint64_t high = 0;
    bool all_or_nothing = int8_ && keys % kKeyStep == 0;
    for (size_t i = 0; i < panel.mask_count; ++i) {
      float* bias = rows_ + i * kTileKeys;
      masking_.fill_bias(panel.masks[i], tile, {bias, kTileKeys});
      low |= kernels_.visible_bits(bias);
      high |= kernels_.visible_bits(bias + 64);
      all_or_nothing = all_or_nothing && all_alike(std::span(bias, keys));
    }
    if ((low | high) == 0) return {};
    const int begin = low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high);
    const int end = high != 0 ? 128 - std::countl_zero(high) : 64 - std::countl_zero(low);

    std::array<const void*, kMaxPanelRows> rows{};
    for (int lane = 0; lane < lanes_; ++lane)
      rows[lane] = rows_ + panel.mask_of_lane[lane] * kTileKeys;
    kernels_.rows_to_panel(rows.data(), static_cast<int>(round_up(end, kGroup)), bias_);
    const auto first = static_cast<int>(round_down(begin, kKeyStep));
    return {key_set(low, high), first, static_cast<int>(round_up(end, kKeyStep)) - first,
            bias_ + first * lanes_, all_or_nothing};
  }

  void score(int64_t index, const Sight& sight, const ValueTile& values) {
    const Panel& panel = panels_[index];
    const auto size = static_cast<int>(problem_.k.size);
    const float* logs = &values.logs[sight.first];
    if (int16_) {
      const float* keys = tile_.short_keys() + sight.first * tile_.short_stride();
      const float product = panel.greatest_step * tile_.greatest_step(sight.seen);
      if (product <= kMaxInt16Product / (kRowLength * kRowLength)) {
        kernels_.score_int16({short_queries(index), keys, tile_.short_stride(), (size + 1) / 2,
                              sight.count, tile_.key_steps() + sight.first, panel.steps.data(),
                              logs, scores_, &extremes_, &errands_});
        return;
      }
    }
    kernels_.score_f32({float_queries(index),
                        tile_.float_keys() + sight.first * tile_.float_stride(),
                        tile_.float_stride(), size, sight.count, nullptr, scales_.data(), logs,
                        scores_, &extremes_, &errands_});
  }

  void fold_tile(int64_t index, const Sight& sight) {
    Panel& panel = panels_[index];
    const bool bytes = int8_ && sight.all_or_nothing && !tile_.byte_values().coarse;
    const ValueKernels& wide = int16_ ? kernels_.values_int16 : kernels_.values_f32;
    const ValueTile& values = bytes ? tile_.byte_values() : tile_.values(wide);
    score(index, sight, values);

    // A V row that is not finite was zeroed. Through its score it spoils just the rows that see it.
    const KeySet faulty = key_set(values.faulty[0], values.faulty[1]) & sight.seen;
    for (int i = 0; faulty.any() && i < sight.count; ++i) {
      if (faulty[sight.first + i]) std::fill_n(scores_ + i * lanes_, lanes_, NAN);
    }
    const bool plain = sight.bias == nullptr && problem_.softcap == 0 && !problem_.logit_offsets;
    if (!plain) {
      kernels_.finish_logits({scores_, sight.count,
                              problem_.logit_offsets ? panel.offsets.data() : nullptr,
                              problem_.softcap, sight.bias, panel.slopes.data()});
    }
    (bytes ? kernels_.values_int8 : wide)
        .accumulate({scores_, sight.first, sight.count, plain ? &extremes_ : nullptr, &values,
                     static_cast<int>(problem_.v.size), panel.peaks.data(), panel.totals.data(),
                     sums_of(index), &errands_});
  }

  void finish(int64_t index) {
    const Panel& panel = panels_[index];
    const int64_t output_bytes = problem_.output.row_bytes();
    for (int lane = 0; lane < panel.rows.size(); ++lane)
      prefetch_row(problem_.output.row(lane_row(panel, lane)), output_bytes);
    kernels_.panel_to_rows(sums_of(index), value_size_, rows_);
    for (int lane = 0; lane < panel.rows.size(); ++lane) {
      finish_row(problem_, lane_row(panel, lane), kernels_.of(*problem_.v.format).order,
                 {panel.peaks[lane], panel.totals[lane]}, rows_ + lane * value_size_);
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  Masking masking_;
  Tile tile_;
  bool int16_, int8_;
  int lanes_, key_size_, value_size_;
  CoverageMemo memo_;
  PanelFloats scales_{};
  PanelExtremes extremes_{};
  Errands errands_;

  Panel* panels_;
  float* short_queries_;
  float* sums_;
  float* scores_;
  float* bias_;
  float* rows_;  // a panel's worth, on their way to or from a transposition
  float* float_queries_;

  int64_t batch_ = 0, group_ = 0;
  Range item_rows_;
  Sequence sequence_{};
};

// Large items decode less often, and small ones share out more evenly. Times are in panels.
int64_t choose_panels_per_item(int64_t panels, int64_t groups, int64_t most, int threads) {
  constexpr double kDecodeCost = 1;
  constexpr double kStraggling = 0.25;  // of an item, for which the last thread works alone
  int64_t best = 1;
  double best_time = INFINITY;
  for (int64_t size = 1; size <= std::min(panels, most); ++size) {
    const auto rounds = static_cast<double>(ceil_div(groups * ceil_div(panels, size), threads));
    const double time =
        (rounds + (threads > 1 ? kStraggling : 0)) * (static_cast<double>(size) + kDecodeCost);
    if (time < best_time) {
      best = size;
      best_time = time;
    }
  }
  return best;
}

int64_t worker_bytes(const Problem& problem, const Kernels& kernels, int64_t rows) {
  Arena arena;
  const Worker measured(problem, kernels, rows, arena);
  return arena.used();
}

Plan plan(const Problem& problem, const Kernels& kernels, int threads) {
  const int64_t lanes = kernels.panel_rows();
  const int64_t groups = problem.batches * problem.groups();
  const int64_t width = padded_size(problem.k.size) + padded_size(problem.v.size);
  const int64_t most = std::min(kMaxItemRows, kMaxItemValues / width) / lanes;
  // Of a ragged batch, only so many sequences can be as long as the longest.
  const int64_t busy = problem.q.batches * (problem.q.tokens / problem.queries) * problem.groups();
  const int64_t rows = lanes * choose_panels_per_item(ceil_div(problem.rows_per_group(), lanes),
                                                      busy, most, threads);
  const char* arithmetic = uses_int16(problem, kernels) ? "int16" : "f32";
  return {.key_arithmetic = arithmetic,
          .value_arithmetic = uses_int8(problem, kernels) ? "int8" : arithmetic,
          .threads = threads,
          .workspace_bytes = Arena().skip(threads * worker_bytes(problem, kernels, rows)).needed(),
          .rows_per_item = rows,
          .items = groups * ceil_div(problem.rows_per_group(), rows)};
}

Outcome run(const Problem& problem, const Kernels& kernels, const Plan& plan, std::byte* workspace,
            Team& team) {
  const int64_t bytes = worker_bytes(problem, kernels, plan.rows_per_item);
  const int64_t groups = problem.batches * problem.groups();
  return team.run([&](int number) {
    Arena arena = Arena(workspace).skip(number * bytes);
    Worker worker(problem, kernels, plan.rows_per_item, arena);
    const auto cancelled = [&] { return team.cancelled(number); };
    for (int64_t item = team.claim(); item < plan.items && !cancelled(); item = team.claim()) {
      // Late queries see the most keys, so they go first.
      const int64_t block = (plan.items - 1 - item) / groups;
      const int64_t batch = item % groups / problem.groups();
      const Range rows = piece_of_rows(problem, batch, block, plan.rows_per_item);
      if (!rows.empty()) worker.attend(batch, item % problem.groups(), rows, cancelled);
    }
  });
}

}  // namespace
}  // namespace prefill

const Engine kPrefill{"prefill", prefill::plan, prefill::run};

}  // namespace kvattn::cpu
