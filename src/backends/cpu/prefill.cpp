// The engine for many queries. An item is up to kMaxItemRows rows of one group, cut into panels.
// It walks the keys a tile at a time, and each decoded tile serves all its panels, so the format
// costs next to nothing. Panels and tiles lie at fixed places, so the size of items, which
// follows the thread count, cannot change a result.
#include "backends/cpu/masking.h"
#include "backends/cpu/tile.h"

namespace kvattn::cpu {
namespace {

constexpr int64_t kMaxItemRows = 512;
constexpr int64_t kMaxItemValues = kMaxItemRows * 512;  // rows times (Dk + Dv)

// Rounding Q and K to int16 moves a logit by about 1.8e-5 * scale * |Q| * |K|. Beyond this
// product the error would leave the accuracy table, and a panel scores the tile in f32 instead.
constexpr float kMaxInt16Product = 384;

bool uses_int16(const Problem& problem, const Kernels& kernels) {
  return kernels.has_integers && !problem.exact;
}

struct Panel {
  Range rows;
  PanelFloats peaks, totals, steps, offsets, slopes;
  float greatest_step;
  bool has_float_queries;
  // The heads of a query mostly share a mask row, so each is kept once.
  std::array<MaskRow, kMaxPanelRows> masks;
  size_t mask_count;
  std::array<uint8_t, kMaxPanelRows> mask_of_lane;

  [[nodiscard]] std::span<const MaskRow> mask_rows() const { return {masks.data(), mask_count}; }
};

// The part of a tile that a panel works on.
struct Sight {
  KeySet seen;  // by any of its rows
  int first = 0, count = 0;
  const float* bias = nullptr;
};

class Worker {
 public:
  Worker(const Problem& problem, const Kernels& kernels, int64_t rows, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        masking_(problem, kernels),
        tile_(problem, kernels, arena),
        int16_(uses_int16(problem, kernels)),
        lanes_(kernels.panel_rows()),
        key_size_(padded_size(problem.k.size)),
        value_size_(padded_size(problem.v.size)),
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
    batch_ = batch;
    group_ = group;
    sequence_ = problem_.sequence(batch);
    const int64_t count = ceil_div(rows.size(), lanes_);
    for (int64_t i = 0; i < count; ++i) start(i, piece(i, lanes_, rows.size()).shifted(rows.begin));

    const Range keys{panels_[0].mask_rows().front().window.begin,
                     panels_[count - 1].mask_rows().back().window.end};
    for (int64_t index = keys.begin / kTileKeys; index * kTileKeys < keys.end; ++index) {
      if (cancelled()) return;
      const Range tile = piece(index, kTileKeys, sequence_.keys);
      tile_.move_to(batch, group * problem_.group_size, tile);
      for (int64_t i = 0; i < count; ++i) {
        const Range next = i + 1 < count ? tile : piece(index + 1, kTileKeys, sequence_.keys);
        if (!next.empty()) masking_.prefetch(panels_[i + 1 < count ? i + 1 : 0].mask_rows(), next);
        fold_tile(i, tile);
      }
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
    for (int lane = 0; lane < lanes_; ++lane) {
      const RowIndex at = lane_row(panel, lane);
      panel.offsets[lane] = problem_.logit_offsets ? problem_.logit_offsets.scalar(at) : 0;
      panel.slopes[lane] = static_cast<float>(problem_.slope(at.head));
      const MaskRow mask = masking_.row(sequence_, at);
      if (lane == 0 || mask != panel.mask_rows().back()) panel.masks[panel.mask_count++] = mask;
      panel.mask_of_lane[lane] = panel.mask_count - 1;
    }
    std::fill_n(sums_of(index), lanes_ * value_size_, 0.0F);
    if (int16_) quantize_queries(index);
  }

  // Loads the panel's queries, lets change(lane, row) work on each, and transposes `words` of each.
  template <class Change>
  void load_queries(const Panel& panel, int words, float* to, Change change) {
    std::array<const void*, kMaxPanelRows> rows{};
    for (int lane = 0; lane < lanes_; ++lane) {
      float* row = rows_ + lane * key_size_;
      load_query(problem_, kernels_, lane_row(panel, lane),
                 kernels_.of(*problem_.k.format).float_order, row);
      change(lane, row);
      rows[lane] = row;
    }
    kernels_.rows_to_panel(rows.data(), words, to);
  }

  [[nodiscard]] float* short_queries(int64_t index) const {
    return short_queries_ + index * lanes_ * key_size_ / 2;
  }

  void quantize_queries(int64_t index) {
    Panel& panel = panels_[index];
    panel.greatest_step = 0;
    load_queries(panel, key_size_ / 2, short_queries(index), [&](int lane, float* row) {
      const float length = kernels_.quantize_row(row, key_size_, reinterpret_cast<int16_t*>(row));
      const float step = length * (1 / kRowLength) * problem_.scale;
      panel.steps[lane] = step;
      panel.greatest_step =
          std::max(panel.greatest_step, std::isnan(step) ? INFINITY : std::abs(step));
    });
  }

  const float* float_queries(int64_t index) {
    float* queries = float_queries_ + index * lanes_ * key_size_;
    if (!std::exchange(panels_[index].has_float_queries, true)) {
      load_queries(panels_[index], key_size_, queries, [](int /*lane*/, float* /*row*/) {});
    }
    return queries;
  }

  Sight look(const Panel& panel, Range tile) {
    const Coverage coverage = masking_.coverage(panel.mask_rows(), tile);
    if (coverage == Coverage::hidden) return {};
    const auto keys = static_cast<int>(tile.size());
    if (coverage == Coverage::open && keys % kKeyStep == 0)
      return {~KeySet() >> (kTileKeys - keys), 0, keys};

    static_assert(kTileKeys == 128);
    uint64_t low = 0;
    uint64_t high = 0;
    for (size_t i = 0; i < panel.mask_count; ++i) {
      float* bias = rows_ + i * kTileKeys;
      masking_.fill_bias(panel.masks[i], tile, {bias, kTileKeys});
      low |= kernels_.visible_bits(bias);
      high |= kernels_.visible_bits(bias + 64);
    }
    if ((low | high) == 0) return {};
    const int begin = low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high);
    const int end = high != 0 ? 128 - std::countl_zero(high) : 64 - std::countl_zero(low);

    std::array<const void*, kMaxPanelRows> rows{};
    for (int lane = 0; lane < lanes_; ++lane)
      rows[lane] = rows_ + panel.mask_of_lane[lane] * kTileKeys;
    kernels_.rows_to_panel(rows.data(), static_cast<int>(round_up(end, kGroup)), bias_);
    const auto first = static_cast<int>(round_down(begin, kKeyStep));
    return {KeySet(high) << 64 | KeySet(low), first,
            static_cast<int>(round_up(end, kKeyStep)) - first, bias_ + first * lanes_};
  }

  void score(int64_t index, const Sight& sight) {
    const Panel& panel = panels_[index];
    const auto size = static_cast<int>(problem_.k.size);
    if (int16_) {
      const float* keys = tile_.short_keys() + sight.first * tile_.short_stride();
      const float product = panel.greatest_step * tile_.greatest_step(sight.seen);
      if (product <= kMaxInt16Product / (kRowLength * kRowLength)) {
        kernels_.panel_int16.score({short_queries(index), keys, tile_.short_stride(),
                                    (size + 1) / 2, sight.count, tile_.key_steps() + sight.first,
                                    panel.steps.data(), scores_});
        return;
      }
    }
    kernels_.panel_f32.score(
        {float_queries(index), tile_.float_keys() + sight.first * tile_.float_stride(),
         tile_.float_stride(), size, sight.count, nullptr, scales_.data(), scores_});
  }

  void fold_tile(int64_t index, Range tile) {
    Panel& panel = panels_[index];
    const Sight sight = look(panel, tile);
    if (sight.count == 0) return;
    score(index, sight);

    const PanelKernels& arithmetic = int16_ ? kernels_.panel_int16 : kernels_.panel_f32;
    const float* values = tile_.values(arithmetic);
    // A V row that is not finite was zeroed. Through its score it spoils just the rows that see it.
    if (const KeySet faulty = tile_.faulty_values() & sight.seen; faulty.any()) {
      for (int i = 0; i < sight.count; ++i) {
        if (faulty[sight.first + i]) std::fill_n(scores_ + i * lanes_, lanes_, NAN);
      }
    }
    kernels_.finish_logits({scores_, sight.count,
                            problem_.logit_offsets ? panel.offsets.data() : nullptr,
                            problem_.softcap, sight.bias, panel.slopes.data()});
    arithmetic.accumulate({scores_, sight.first, sight.count, values, tile_.value_peaks(),
                           static_cast<int>(problem_.v.size), panel.peaks.data(),
                           panel.totals.data(), sums_of(index)});
  }

  void finish(int64_t index) {
    const Panel& panel = panels_[index];
    kernels_.panel_to_rows(sums_of(index), value_size_, rows_);
    for (int lane = 0; lane < panel.rows.size(); ++lane) {
      finish_row(problem_, lane_row(panel, lane), kernels_.of(*problem_.v.format).float_order,
                 {panel.peaks[lane], panel.totals[lane]}, rows_ + lane * value_size_);
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  Masking masking_;
  Tile tile_;
  bool int16_;
  int lanes_, key_size_, value_size_;
  PanelFloats scales_{};

  Panel* panels_;
  float* short_queries_;
  float* sums_;
  float* scores_;
  float* bias_;
  float* rows_;  // a panel's worth, on their way to or from a transposition
  float* float_queries_;

  int64_t batch_ = 0, group_ = 0;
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
  const int64_t groups = problem.q.batches * problem.groups();
  const int64_t width = padded_size(problem.k.size) + padded_size(problem.v.size);
  const int64_t most = std::min(kMaxItemRows, kMaxItemValues / width) / lanes;
  const int64_t rows = lanes * choose_panels_per_item(ceil_div(rows_per_group(problem), lanes),
                                                      groups, most, threads);
  const char* arithmetic = uses_int16(problem, kernels) ? "int16" : "f32";
  return {.key_arithmetic = arithmetic,
          .value_arithmetic = arithmetic,
          .threads = threads,
          .workspace_bytes = Arena().skip(threads * worker_bytes(problem, kernels, rows)).needed(),
          .rows_per_item = rows,
          .items = groups * ceil_div(rows_per_group(problem), rows)};
}

Outcome run(const Problem& problem, const Kernels& kernels, const Plan& plan, std::byte* workspace,
            Team& team) {
  const int64_t bytes = worker_bytes(problem, kernels, plan.rows_per_item);
  const int64_t groups = problem.q.batches * problem.groups();
  return team.run([&](int number) {
    Arena arena = Arena(workspace).skip(number * bytes);
    Worker worker(problem, kernels, plan.rows_per_item, arena);
    const auto cancelled = [&] { return team.cancelled(number); };
    for (int64_t item = team.claim(); item < plan.items && !cancelled(); item = team.claim()) {
      // Late queries see the most keys, so they go first.
      const int64_t block = (plan.items - 1 - item) / groups;
      worker.attend(item % groups / problem.groups(), item % problem.groups(),
                    piece(block, plan.rows_per_item, rows_per_group(problem)), cancelled);
    }
  });
}

}  // namespace

const Engine kPrefill{"prefill", plan, run};

}  // namespace kvattn::cpu
