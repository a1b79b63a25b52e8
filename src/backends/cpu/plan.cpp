#include "backends/cpu/plan.h"

namespace kvattn::cpu {
namespace {

constexpr int64_t kDecodeItemRows = 64;

constexpr int64_t kStackItems = 4;  // a stack of leaves has room for so many of the largest items
constexpr int64_t kRowStep = 4;     // multipliers are fastest on multiples of this many rows

// A tile of K and V and the next one, which is being prefetched, should fit in a core's cache.
constexpr int64_t kBestTileBytes = 220 << 10;
constexpr int64_t kMaxTileBytes = 384 << 10;

int64_t floor_power_of_two(int64_t value) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(value)));
}

// The size of the pieces when `total` is cut evenly into pieces of at most `most`.
int64_t even_share(int64_t total, int64_t most) {
  return total == 0 ? 1 : ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

int64_t head_bytes(const Problem& problem) { return problem.k.row_bytes() + problem.v.row_bytes(); }

// Whether enough rows share a tile to repay rounding it to int16 with one scale for each row.
// Decode counts just one query's rows, so that its bits hold for any number of queries. Block
// formats need more rows, since their own levels are integers already.
bool has_many_rows(const Problem& problem, const View& cache, bool is_decode) {
  return !is_decode || problem.group_size >= (cache.format->is_float() ? 12 : 32);
}

const KeyPipeline& choose_float_keys(const Problem& problem, const Kernels& kernels) {
  return is_interleaved(problem, problem.k) ? kernels.of(*problem.k.format).float_keys
                                            : kernels.keys_f32;
}

const KeyPipeline& choose_keys(const Problem& problem, const Kernels& kernels, bool is_decode) {
  const KeyPipeline& own = kernels.of(*problem.k.format).keys;
  if (is_interleaved(problem, problem.k))
    return problem.exact || own.arithmetic == nullptr ? choose_float_keys(problem, kernels) : own;
  if (problem.k.format->is_uniform()) {  // whose own pipeline takes only interleaved pages
    const bool in_int16 = !problem.exact && kernels.keys_int16.arithmetic != nullptr;
    return in_int16 ? kernels.keys_int16 : kernels.keys_f32;
  }
  const bool is_float = problem.k.format->is_float();
  const bool has_bytes = own.word_values == 4;
  if (!problem.exact) {
    const bool many_rows =
        has_many_rows(problem, problem.k, is_decode) && !(is_decode && has_bytes);
    if (many_rows && kernels.keys_int16.arithmetic != nullptr) return kernels.keys_int16;
    if (!is_float && own.arithmetic != nullptr && (is_decode || has_bytes)) return own;
  }
  return is_float && is_decode ? own : kernels.keys_f32;
}

bool has_byte_weights(const ValuePipeline& values, const Problem& problem) {
  return values.word_values == 4 && problem.v.format->code_bits() < 8;
}

const ValuePipeline& choose_values(const Tiling& tiling) {
  const Problem& problem = tiling.problem;
  const Kernels& kernels = tiling.kernels;
  const ValuePipeline& own = kernels.of(*problem.v.format).values;
  const bool is_too_coarse = has_byte_weights(own, problem) && !tiling.averages_over(4);
  if (is_interleaved(problem, problem.v)) {
    const bool in_bytes = !problem.exact && own.arithmetic != nullptr && !is_too_coarse;
    return in_bytes ? own : kernels.of(*problem.v.format).float_values;
  }
  if (problem.v.format->is_uniform()) {
    const bool in_int16 = !problem.exact && kernels.values_int16.arithmetic != nullptr;
    return in_int16 ? kernels.values_int16 : kernels.of(formats::f32).values;
  }
  if (!problem.exact) {
    if (own.word_values == 4 && !is_too_coarse) return own;
    const bool wants_int16 = is_too_coarse || has_many_rows(problem, problem.v, tiling.is_decode);
    if (wants_int16 && kernels.values_int16.arithmetic != nullptr) return kernels.values_int16;
    if (own.word_values == 2 && tiling.is_decode) return own;
  }
  return problem.v.format->is_float() && tiling.is_decode ? own : kernels.of(formats::f32).values;
}

// Long tiles have less overhead, but in decode it matters more that one has room for all heads.
int64_t choose_tile_keys(const Tiling& tiling) {
  const Problem& problem = tiling.problem;
  // With nothing to unpack, a long tile takes no more room.
  const bool is_in_place = !tiling.keys->has_words && !tiling.values->has_words;
  if (!tiling.is_decode)
    return has_byte_weights(*tiling.values, problem) && !is_in_place ? kShortTileKeys : kTileKeys;
  const int64_t fitting = kBestTileBytes / head_bytes(problem) / problem.groups();
  return floor_power_of_two(std::clamp<int64_t>(fitting, tiling.kernels.key_step,
                                                is_in_place ? kTileKeys : kShortTileKeys));
}

// Keeps the rows' queries and sums within a core's cache.
int64_t choose_row_limit(const Problem& problem) {
  constexpr int64_t kMostRows = 256;
  constexpr int64_t kMostSums = 64 << 10;
  constexpr int64_t kMostFloats = 144 << 10;  // with the queries
  const int64_t values = padded_size(problem.v.size);
  const int64_t both = padded_size(problem.k.size) + values;
  return floor_power_of_two(std::min({kMostRows, kMostSums / values, kMostFloats / both}));
}

}  // namespace

Tiling::Tiling(const Problem& given, const Kernels& all)
    : problem(given),
      kernels(all),
      is_decode(problem.queries <= most_decode_queries(problem.group_size)),
      keys(&choose_keys(problem, kernels, is_decode)),
      float_keys(&choose_float_keys(problem, kernels)),
      values(&choose_values(*this)),
      tile_keys(choose_tile_keys(*this)),
      has_byte_weights(cpu::has_byte_weights(*values, problem)),
      row_limit_(choose_row_limit(problem)) {
  const int64_t all_rows = problem.rows_per_group() * problem.groups();
  item_rows = std::clamp<int64_t>(all_rows, 1, rows_for(problem.queries));
  slot_rows = std::min(kSlotsPerThread * item_rows, row_limit_ * 3 / 2);
  stack_rows = std::min(kMaxStackDepth * item_rows, row_limit_ * kStackItems);
}

// The most rows in an item of a sequence with so many queries.
int64_t Tiling::rows_for(int64_t queries) const {
  const int64_t rows =
      is_decode ? std::max(problem.group_size, kDecodeItemRows) : queries * problem.group_size;
  return std::clamp<int64_t>(rows, 1, row_limit_);
}

// From the first key of a query's window to the last.
int64_t Tiling::reach() const {
  return std::min(problem.window_left, kMaxPosition) + std::min(problem.window_right, kMaxPosition);
}

// Few rows leave room for a deep stack, and need it: only their keys can be shared out. Large
// leaves are merged less often, and small ones give many threads work when there are few heads.
Leaves Tiling::leaves(int64_t queries) const {
  const int64_t rows = rows_for(queries);
  const auto depth =
      static_cast<int>(std::min<int64_t>(row_limit_ * kStackItems / rows, kMaxStackDepth));
  const int64_t groups = std::clamp<int64_t>(problem.groups(), 2, 8);
  const bool is_tall = rows > kDecodeItemRows;
  const int64_t usual = is_tall ? 1024 : 64 * floor_power_of_two(2 * groups - 1);
  // A window spans at most 2^(depth - 1) of the largest leaves, and a few more for its other rows.
  const int64_t most = std::max(usual, floor_power_of_two(2 * reach()) >> (depth - 1));
  return {is_tall ? usual : kTileKeys, usual, most, depth - 1};
}

// Heads that lie side by side are read together, in address order.
int64_t Tiling::most_groups(int64_t rows) const {
  const auto is_token_major = [&](const View& cache) {
    return is_interleaved(problem, cache) ||
           (cache.head_stride >= 0 && cache.head_stride <= 2 * cache.row_bytes());
  };
  if (!is_decode || problem.mask.heads > 1 || !is_token_major(problem.k) ||
      !is_token_major(problem.v))
    return 1;
  return std::min(item_rows / rows, kMaxTileBytes / (tile_keys * head_bytes(problem)));
}

// Gives the plan's blocks as many splits of the keys as there are slots for.
void Tiling::split_keys(Plan& plan) const {
  const int64_t blocks = problem.batches * ceil_div(problem.groups(), plan.groups_per_item) *
                         ceil_div(problem.rows_per_group(), plan.rows_per_item);
  const int64_t slots =
      std::min(kSlotsPerThread * plan.threads,
               slot_rows * plan.threads / plan.groups_per_item / plan.rows_per_item);
  plan.keys_per_item = leaves(problem.queries).size_at(std::max<int64_t>(problem.keys - 1, 0));
  for (;; plan.keys_per_item *= 2) {
    const int64_t in_reach = ceil_div(reach() + problem.queries, plan.keys_per_item) + 1;
    plan.key_splits = std::clamp<int64_t>(ceil_div(problem.keys, plan.keys_per_item), 1, in_reach);
    if (plan.key_splits == 1 || plan.key_splits <= slots / std::max<int64_t>(blocks, 1)) break;
  }
  plan.items = blocks * plan.key_splits;
}

// Large items unpack less often, and small ones share out more evenly. From the largest down, this
// takes the size whose last thread should finish first.
Plan Tiling::plan(int threads, int64_t busy) const {
  constexpr double kUnpackRows = 6;    // as many rows take as long to multiply
  constexpr double kApart = 1.15;      // what reading a token's heads apart does to the time
  constexpr double kStraggling = 0.5;  // of an item, for which the last thread works alone
  const int64_t rows = problem.rows_per_group();
  const auto arithmetic = [&](const Pipeline& pipeline, const View& cache) {
    const bool in_place = cache.format->is_float() && cache.size % kernels.lanes == 0;
    return is_decode && pipeline.word_values == 1 && !in_place ? "f32-tile" : pipeline.arithmetic;
  };
  const auto share_rows = [&](int64_t most) {
    return std::min(most, round_up(even_share(rows, most), rows > most ? kRowStep : 1));
  };
  Plan plan{.engine = is_decode ? "decode" : "prefill",
            .key_arithmetic = arithmetic(*keys, problem.k),
            .value_arithmetic = arithmetic(*values, problem.v),
            .threads = threads,
            .rows_per_item = share_rows(item_rows)};
  plan.groups_per_item = even_share(problem.groups(), most_groups(plan.rows_per_item));

  Plan best;
  for (double least_time = INFINITY;;) {
    split_keys(plan);
    const int64_t items = plan.items / std::max<int64_t>(problem.batches, 1) * busy;
    const double rounds = static_cast<double>(ceil_div(items, threads)) + kStraggling;
    const double row_cost = static_cast<double>(plan.rows_per_item) + kUnpackRows;
    const double apart = plan.groups_per_item < problem.groups() ? kApart : 1;
    const double time = rounds * apart *
                        (static_cast<double>(plan.groups_per_item) * row_cost + 1) *
                        static_cast<double>(std::min(plan.keys_per_item, problem.keys + 1));
    if (time < least_time) {
      best = plan;
      least_time = time;
    }
    if (threads == 1 || items >= kSlotsPerThread * threads / 2) return best;
    if (plan.groups_per_item > 1) {
      plan.groups_per_item = even_share(problem.groups(), plan.groups_per_item - 1);
    } else if (plan.rows_per_item > kRowStep) {
      plan.rows_per_item = share_rows(round_down(plan.rows_per_item - 1, kRowStep));
    } else {
      return best;
    }
  }
}

// Neighbouring items are a block's splits, and then the same rows of the next groups.
Item Tiling::item(const Plan& plan, int64_t index) const {
  const int64_t row_blocks = ceil_div(problem.rows_per_group(), plan.rows_per_item);
  const int64_t group_blocks = ceil_div(problem.groups(), plan.groups_per_item);
  const int64_t number = index / plan.key_splits;
  const int64_t batch = number / group_blocks / row_blocks;
  // Late queries see the most keys, so they go first.
  const int64_t row_block = row_blocks - 1 - number / group_blocks % row_blocks;
  const Range rows = problem.rows(batch);
  const RowBlock block{batch, piece(number % group_blocks, plan.groups_per_item, problem.groups()),
                       piece(row_block, plan.rows_per_item, rows.size()).shifted(rows.begin)};
  if (block.rows.empty()) return {block};

  const Sequence sequence = problem.sequence(batch);
  const Range seen{problem.window(sequence, block.rows.begin / problem.group_size).begin,
                   problem.window(sequence, (block.rows.end - 1) / problem.group_size).end};
  const Range tiles{round_down(seen.begin, tile_keys), round_up(seen.end, tile_keys)};
  const int64_t first = seen.begin / plan.keys_per_item;
  const int64_t split = first + index % plan.key_splits;
  return {block,
          {first, first + plan.key_splits},
          split,
          piece(split, plan.keys_per_item, sequence.keys).within(tiles)};
}

}  // namespace kvattn::cpu
