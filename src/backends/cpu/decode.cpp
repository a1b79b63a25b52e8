// The engine for few queries. An item is a run of keys for many heads, so a token-major cache is
// read in address order. merger.h says how items are joined.
#include <optional>

#include "backends/cpu/merger.h"

namespace kvattn::cpu {
namespace decode {
namespace {

constexpr int64_t kMaxItemRows = 64;
constexpr int64_t kMaxItemValues = kMaxItemRows * 256;  // rows times head size
// Each item that is part of its rows' keys needs a slot for its result.
constexpr int64_t kSlotsPerThread = 16;
// With fewer items than this, heads are shared out as well as keys.
constexpr int64_t kWantedItemsPerThread = 4;
// Fewer rows than this cost as much to unpack for.
constexpr int64_t kLeastSharedRows = 4;
// A tile of K and V and the next one, which is being prefetched, should fit in a core's cache.
constexpr int64_t kBestTileBytes = 220 << 10;
constexpr int64_t kMaxTileBytes = 384 << 10;

// The rows that the workspace has room for. The number of keys has no say in it.
int64_t most_rows(const Problem& problem) {
  const int64_t width = padded_size(std::max(problem.k.size, problem.v.size));
  return std::clamp<int64_t>(problem.rows_per_group() * problem.groups(), 1,
                             std::min(kMaxItemRows, kMaxItemValues / width));
}

int64_t head_bytes(const Problem& problem) { return problem.k.row_bytes() + problem.v.row_bytes(); }

// Long tiles have less overhead, but it matters more that a tile has room for all heads.
int64_t tile_keys(const Problem& problem) {
  const int64_t fitting = kBestTileBytes / head_bytes(problem) / problem.groups();
  return static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(fitting, kGroup, kStreamKeys)));
}

// Large leaves are merged less often. Small ones give many threads work when there are few heads.
int64_t leaf_keys(const Problem& problem) {
  const auto groups = static_cast<uint64_t>(std::clamp<int64_t>(problem.groups(), 2, 8));
  auto keys = static_cast<int64_t>(64 * std::bit_ceil(groups));
  while (ceil_div(problem.keys, keys) > 1 << kTreeDepth) keys *= 2;
  return keys;
}

// The most runs of `run` keys, from a multiple of it, that a sequence's windows can reach.
int64_t runs_in_reach(const Problem& problem, int64_t run) {
  const int64_t reach = std::min(problem.window_left, problem.keys) +
                        std::min(problem.window_right, problem.keys) + problem.queries;
  return std::max<int64_t>(std::min(ceil_div(problem.keys, run), ceil_div(reach, run) + 1), 1);
}

// The size of the pieces when `total` is cut evenly into pieces of at most `most`.
int64_t even_share(int64_t total, int64_t most) {
  return total == 0 ? 1 : ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

struct Item {
  RowBlock block;
  Range runs;  // of all the block's items
  int64_t run;
  Range keys;  // the whole tiles of the run that the block's windows reach
};

Item item_at(const Problem& problem, const Plan& plan, int64_t index) {
  const int64_t row_blocks = ceil_div(problem.rows_per_group(), plan.rows_per_item);
  const int64_t group_blocks = ceil_div(problem.groups(), plan.groups_per_item);
  const int64_t number = index / plan.key_splits;
  const int64_t batch = number / row_blocks / group_blocks;
  const RowBlock block{
      batch, piece(number / row_blocks % group_blocks, plan.groups_per_item, problem.groups()),
      piece_of_rows(problem, batch, number % row_blocks, plan.rows_per_item)};
  if (block.rows.empty()) return {block};
  const Sequence sequence = problem.sequence(block.batch);
  const Range reach{problem.window(sequence, block.rows.begin / problem.group_size).begin,
                    problem.window(sequence, (block.rows.end - 1) / problem.group_size).end};
  const Range tiles{round_down(reach.begin, tile_keys(problem)),
                    round_up(reach.end, tile_keys(problem))};
  const int64_t first = reach.begin / plan.keys_per_item;
  const int64_t run = first + index % plan.key_splits;
  return {block,
          {first, first + plan.key_splits},
          run,
          piece(run, plan.keys_per_item, sequence.keys).within(tiles)};
}

ItemTree item_tree(const Problem& problem, const Kernels& kernels, int threads, Arena& arena) {
  return {kernels, kSlotsPerThread * threads, most_rows(problem), padded_size(problem.v.size),
          arena};
}

class Worker {
 public:
  Worker(const Problem& problem, const Kernels& kernels, const Plan& plan, Arena& arena)
      : problem_(problem),
        kernels_(kernels),
        plan_(plan),
        tile_keys_(tile_keys(problem)),
        leaf_keys_(leaf_keys(problem)),
        streamer_(problem, kernels, most_rows(problem), arena),
        leaves_(kernels, most_rows(problem), padded_size(problem.v.size), arena) {}

  void work(Team& team, int number, const ItemTree& tree) {
    for (int64_t index = team.claim(); index < plan_.items && !team.cancelled(number);) {
      const Item item = item_at(problem_, plan_, index);
      if (item.block.rows.empty()) {
        index = team.claim();
        continue;
      }
      const int64_t split = item.run - item.runs.begin;
      const int64_t slot = plan_.key_splits == 1 ? number : index;
      leaves_.begin(tree[slot], item.block.size());
      const int64_t next = stream(item, team, number);
      if (tree.deliver(slot - split, item.runs, item.run, item.block.size(), leaves_.finish()))
        finish(item.block, tree[slot - split]);
      index = next;
    }
  }

 private:
  [[nodiscard]] Range tile_at(const Item& item, int64_t first) const {
    return item.keys.within({first, first + tile_keys_});
  }

  // Folds an item's tiles, and returns the next item. Where there are plenty, that is claimed one
  // tile early, so that prefetching never pauses.
  int64_t stream(const Item& item, Team& team, int number) {
    std::optional<int64_t> next;
    for (int64_t first = item.keys.begin; first < item.keys.end && !team.cancelled(number);) {
      const int64_t leaf = first / leaf_keys_;
      streamer_.begin(item.block, leaves_.place_for(leaf));
      for (; first < std::min(item.keys.end, (leaf + 1) * leaf_keys_); first += tile_keys_) {
        if (first + tile_keys_ < item.keys.end) {
          streamer_.look_ahead(item.block, tile_at(item, first + tile_keys_));
        } else if (plan_.items >= kWantedItemsPerThread * plan_.threads) {
          next = team.claim();
          look_ahead_to(*next);
        }
        streamer_.fold_tile(tile_at(item, first));
      }
      if (streamer_.saw_keys()) leaves_.push(leaf);
    }
    return next ? *next : team.claim();
  }

  void look_ahead_to(int64_t index) {
    if (index >= plan_.items) return;
    const Item item = item_at(problem_, plan_, index);
    if (!item.keys.empty()) streamer_.look_ahead(item.block, tile_at(item, item.keys.begin));
  }

  void finish(const RowBlock& block, const PartialRows& rows) const {
    for (int64_t row = 0; row < block.size(); ++row) {
      finish_row(problem_, block.at(problem_, row), kernels_.of(*problem_.v.format).order,
                 rows.weights[row], rows.sums + row * padded_size(problem_.v.size));
    }
  }

  const Problem& problem_;
  const Kernels& kernels_;
  const Plan& plan_;
  int64_t tile_keys_, leaf_keys_;
  Streamer streamer_;
  LeafStack leaves_;
};

int64_t worker_bytes(const Problem& problem, const Kernels& kernels, const Plan& plan) {
  Arena arena;
  const Worker measured(problem, kernels, plan, arena);
  return arena.used();
}

const char* arithmetic_of(const Problem& problem, const Kernels& kernels, const View& cache) {
  return route_of(problem, kernels, cache) == Route::staged ? "f32-tile"
                                                            : kernels.of(*cache.format).arithmetic;
}

Plan plan(const Problem& problem, const Kernels& kernels, int threads) {
  const int64_t rows = problem.rows_per_group();
  const int64_t leaves = problem.batches * runs_in_reach(problem, leaf_keys(problem));
  const int64_t spare_threads = threads / std::max<int64_t>(leaves * problem.groups(), 1);
  const int64_t shared_rows =
      std::max(rows / std::max<int64_t>(spare_threads, 1), kLeastSharedRows);
  Plan plan{.key_arithmetic = arithmetic_of(problem, kernels, problem.k),
            .value_arithmetic = arithmetic_of(problem, kernels, problem.v),
            .threads = threads,
            .rows_per_item = even_share(rows, std::min(most_rows(problem), shared_rows)),
            .keys_per_item = leaf_keys(problem)};
  const int64_t row_blocks = ceil_div(rows, plan.rows_per_item);

  const int64_t tile_bytes = tile_keys(problem) * head_bytes(problem);
  const int64_t wanted_items = threads == 1 ? 1 : kWantedItemsPerThread * threads;
  plan.groups_per_item =
      even_share(problem.groups(),
                 std::min({most_rows(problem) / plan.rows_per_item, kMaxTileBytes / tile_bytes,
                           problem.groups() * row_blocks * leaves / wanted_items}));

  const int64_t blocks =
      problem.batches * row_blocks * ceil_div(problem.groups(), plan.groups_per_item);
  for (;; plan.keys_per_item *= 2) {
    plan.key_splits = runs_in_reach(problem, plan.keys_per_item);
    plan.items = blocks * plan.key_splits;
    if (plan.key_splits == 1 || plan.items <= kSlotsPerThread * threads) break;
  }

  Arena arena;
  item_tree(problem, kernels, threads, arena);
  plan.workspace_bytes = arena.skip(threads * worker_bytes(problem, kernels, plan)).needed();
  return plan;
}

Outcome run(const Problem& problem, const Kernels& kernels, const Plan& plan, std::byte* workspace,
            Team& team) {
  Arena shared(workspace);
  const ItemTree tree = item_tree(problem, kernels, plan.threads, shared);
  tree.reset(plan.key_splits == 1 ? plan.threads : plan.items);
  const int64_t bytes = worker_bytes(problem, kernels, plan);
  return team.run([&](int number) {
    Arena arena = shared.skip(number * bytes);
    Worker(problem, kernels, plan, arena).work(team, number, tree);
  });
}

}  // namespace
}  // namespace decode

const Engine kDecode{"decode", decode::plan, decode::run};

}  // namespace kvattn::cpu
