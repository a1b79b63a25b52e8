// The engine for few queries, where the limit is memory bandwidth. An item is one split of the
// keys for many heads, so a token-major cache is read in address order.
//
// Splits begin at fixed key positions and are merged strictly in order, so neither the thread
// count nor the keys that follow can change a row's bits. Finished splits wait for their turn in
// a small ring, which keeps the workspace flat.
#include <memory>
#include <thread>

#include "backends/cpu/streamer.h"

namespace kvattn::cpu {
namespace {

constexpr int64_t kSplitKeys = 512;
constexpr int64_t kSlotsPerThread = 3;
constexpr int64_t kMaxItemValues = int64_t{kMaxStreamRows} * 256;  // rows times head size
// A tile of K and V and the next one, which is being prefetched, should fit in a core's cache.
constexpr int64_t kMaxTileBytes = 256 << 10;

// The rows that the workspace has room for. The number of keys has no say in it.
int64_t most_rows(const Problem& problem) {
  const int64_t width = padded_size(std::max(problem.k.size, problem.v.size));
  return std::clamp<int64_t>(rows_per_group(problem) * problem.groups(), 1,
                             std::min<int64_t>(kMaxStreamRows, kMaxItemValues / width));
}

struct Item {
  RowBlock block;
  int64_t split;
  Range keys;  // the whole tiles of the split that the block's windows reach
};

Item item_at(const Problem& problem, const Plan& plan, int64_t index) {
  const int64_t row_blocks = ceil_div(rows_per_group(problem), plan.rows_per_item);
  const int64_t group_blocks = ceil_div(problem.groups(), plan.groups_per_item);
  const int64_t number = index / plan.key_splits;
  const RowBlock block{
      number / row_blocks / group_blocks,
      piece(number / row_blocks % group_blocks, plan.groups_per_item, problem.groups()),
      piece(number % row_blocks, plan.rows_per_item, rows_per_group(problem))};
  const Sequence sequence = problem.sequence(block.batch);
  const Range reach{problem.window(sequence, block.rows.begin / problem.group_size).begin,
                    problem.window(sequence, (block.rows.end - 1) / problem.group_size).end};
  const Range tiles{round_down(reach.begin, kStreamKeys), round_up(reach.end, kStreamKeys)};
  const int64_t split = index % plan.key_splits;
  return {block, split, piece(split, kSplitKeys, sequence.keys).within(tiles)};
}

// Collects the items' results in order, and writes the output of each block that is complete.
class Merger {
 public:
  Merger(const Problem& problem, const Kernels& kernels, const Plan& plan, Arena& arena)
      : problem_(problem),
        plan_(plan),
        order_(sums_order(problem, kernels)),
        size_(padded_size(problem.v.size)),
        slot_count_(kSlotsPerThread * plan.threads),
        slots_(arena.take<Slot>(slot_count_)),
        total_(PartialRows::take(arena, most_rows(problem), size_)) {
    for (int64_t i = 0; i < slot_count_; ++i) {
      const PartialRows rows = PartialRows::take(arena, most_rows(problem), size_);
      if (slots_ != nullptr) std::construct_at(slots_ + i)->rows = rows;
    }
  }

  // Whether the item may use its slot yet. The earliest item that is unmerged always may, and a
  // running worker holds it, so waiting ends however few workers run at once.
  [[nodiscard]] bool has_room(int64_t index) const {
    return plan_.key_splits == 1 || index < merged_.load() + slot_count_;
  }

  [[nodiscard]] const PartialRows& rows_for(int64_t index, int worker) const {
    return slots_[plan_.key_splits == 1 ? worker : index % slot_count_].rows;
  }

  void deliver(int64_t index, const Item& item, const PartialRows& rows, bool saw_keys) {
    if (plan_.key_splits == 1) {  // merging into nothing changes no bit
      if (!saw_keys) rows.clear(item.block.size(), size_);
      finish(item.block, rows);
      return;
    }
    Slot& slot = slots_[index % slot_count_];
    slot.item = item;
    slot.saw_keys = saw_keys;
    slot.ready = index;
    // Whoever holds the flag looks again after dropping it, so no delivery is missed.
    while (next_is_ready() && !merging_.exchange(true)) {
      for (; next_is_ready(); ++merged_) merge(slots_[merged_ % slot_count_]);
      merging_ = false;
    }
  }

 private:
  struct alignas(kCacheLine) Slot {
    std::atomic<int64_t> ready{-1};  // the item whose result this is
    PartialRows rows{};
    Item item{};
    bool saw_keys = false;
  };

  [[nodiscard]] bool next_is_ready() const {
    const int64_t next = merged_;
    return slots_[next % slot_count_].ready == next;
  }

  void merge(const Slot& slot) const {
    const RowBlock& block = slot.item.block;
    if (slot.item.split == 0) total_.clear(block.size(), size_);
    for (int64_t row = 0; slot.saw_keys && row < block.size(); ++row) {
      merge_row(total_.weights[row], total_.sums + row * size_, slot.rows.weights[row],
                slot.rows.sums + row * size_, size_);
    }
    if (slot.item.split == plan_.key_splits - 1) finish(block, total_);
  }

  void finish(const RowBlock& block, const PartialRows& rows) const {
    for (int64_t row = 0; row < block.size(); ++row) {
      finish_row(problem_, block.at(problem_, row), order_, rows.weights[row],
                 rows.sums + row * size_);
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const Order& order_;
  int size_;
  int64_t slot_count_;
  Slot* slots_;
  PartialRows total_;
  std::atomic<int64_t> merged_{0};
  std::atomic<bool> merging_{false};
};

int64_t streamer_bytes(const Problem& problem, const Kernels& kernels) {
  Arena arena;
  const Streamer measured(problem, kernels, most_rows(problem), arena);
  return arena.used();
}

// The size of the pieces when `total` is cut evenly into pieces of at most `most`.
int64_t even_share(int64_t total, int64_t most) {
  return total == 0 ? 1 : ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

const char* name_of(Route route) {
  return route == Route::int16 ? "int16" : route == Route::f32 ? "f32" : "f32-tile";
}

Plan plan(const Problem& problem, const Kernels& kernels, int threads) {
  Plan plan{.key_arithmetic = name_of(route_of(problem, kernels, problem.k)),
            .value_arithmetic = name_of(route_of(problem, kernels, problem.v)),
            .threads = threads,
            .rows_per_item = even_share(rows_per_group(problem), most_rows(problem)),
            .key_splits = std::max<int64_t>(ceil_div(problem.keys, kSplitKeys), 1)};
  const int64_t items_per_group =
      problem.q.batches * ceil_div(rows_per_group(problem), plan.rows_per_item) * plan.key_splits;
  const int64_t tile_bytes = kStreamKeys * (problem.k.row_bytes() + problem.v.row_bytes());
  // A short context has few splits, so the heads are shared out as well.
  const int64_t wanted_items = threads == 1 ? 1 : int64_t{4} * threads;
  plan.groups_per_item =
      even_share(problem.groups(),
                 std::min({most_rows(problem) / plan.rows_per_item, kMaxTileBytes / tile_bytes,
                           problem.groups() * items_per_group / wanted_items}));
  plan.items = items_per_group * ceil_div(problem.groups(), plan.groups_per_item);

  Arena arena;
  const Merger measured(problem, kernels, plan, arena);
  plan.workspace_bytes = arena.skip(threads * streamer_bytes(problem, kernels)).needed();
  return plan;
}

// Folds an item's tiles, and returns the worker's next item. That is claimed one tile early, so
// that prefetching never pauses.
int64_t stream(const Problem& problem, const Plan& plan, const Item& item, Streamer& streamer,
               Team& team) {
  const auto tile_at = [](const Item& of, int64_t first) {
    return of.keys.within({first, first + kStreamKeys});
  };
  if (item.keys.empty()) return team.claim();
  int64_t first = item.keys.begin;
  for (; first + kStreamKeys < item.keys.end; first += kStreamKeys) {
    streamer.look_ahead(item.block, tile_at(item, first + kStreamKeys));
    streamer.fold_tile(tile_at(item, first));
  }
  const bool early = plan.items >= int64_t{4} * plan.threads;
  const int64_t next = early ? team.claim() : plan.items;
  if (next < plan.items) {
    const Item later = item_at(problem, plan, next);
    if (!later.keys.empty()) streamer.look_ahead(later.block, tile_at(later, later.keys.begin));
  }
  streamer.fold_tile(tile_at(item, first));
  return early ? next : team.claim();
}

Outcome run(const Problem& problem, const Kernels& kernels, const Plan& plan, std::byte* workspace,
            Team& team) {
  Arena shared(workspace);
  Merger merger(problem, kernels, plan, shared);
  const int64_t bytes = streamer_bytes(problem, kernels);
  return team.run([&](int worker) {
    Arena arena = shared.skip(worker * bytes);
    Streamer streamer(problem, kernels, most_rows(problem), arena);
    for (int64_t index = team.claim(); index < plan.items;) {
      if (team.cancelled(worker)) return;
      if (!merger.has_room(index)) {
        std::this_thread::yield();
        continue;
      }
      const Item item = item_at(problem, plan, index);
      const PartialRows& rows = merger.rows_for(index, worker);
      streamer.begin(item.block, rows);
      const int64_t next = stream(problem, plan, item, streamer, team);
      merger.deliver(index, item, rows, streamer.saw_keys());
      index = next;
    }
  });
}

}  // namespace

const Engine kDecode{"decode", plan, run};

}  // namespace kvattn::cpu
