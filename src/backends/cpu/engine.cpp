#include "backends/cpu/engine.h"

#include "backends/cpu/attention.h"

namespace kvattn::cpu {
namespace {

class Worker {
 public:
  Worker(const Tiling& tiling, const Plan& plan, Arena& arena)
      : tiling_(tiling), plan_(plan), attention_(tiling, arena), stack_(tiling, arena) {}

  void work(Team::Member member, const ItemTree& tree) {
    for (int64_t index = member.claim(); index != Team::kNoItem && !member.cancelled();) {
      const Item item = tiling_.item(plan_, index);
      int64_t next = Team::kNoItem;
      if (!item.block.rows.empty()) {
        const int64_t slot = plan_.key_splits == 1 ? member.number() : index;
        const int64_t first_slot = slot - (item.split - item.splits.begin);
        stack_.begin(tree[slot], item.block.size());
        next = walk(item, member);
        if (member.cancelled()) return;
        if (tree.deliver(first_slot, item.splits, item.split, item.block.size(), stack_.finish()))
          attention_.write_output(item.block, tree[first_slot]);
      }
      index = next != Team::kNoItem ? next : member.claim();
    }
  }

 private:
  [[nodiscard]] Range tile_at(Range keys, int64_t first) const {
    return keys.within({first, first + tiling_.tile_keys});
  }

  // Attends over an item's keys. Returns the worker's next item if that has been claimed, which
  // happens one tile early so that prefetching never pauses.
  int64_t walk(const Item& item, Team::Member& member) {
    int64_t next = Team::kNoItem;
    const Range keys = attention_.begin(item.block, item.keys);
    const Leaves leaves = tiling_.leaves(tiling_.problem.tokens(item.block.batch).size());
    for (int64_t first = keys.begin; first < keys.end;) {
      const int64_t leaf = round_down(first, leaves.size_at(first));
      const int64_t end = std::min(keys.end, leaf + leaves.size_at(first));
      attention_.begin_leaf(stack_.place_for(leaf));
      for (; first < end; first += tiling_.tile_keys) {
        if (member.cancelled()) return next;
        if (first + tiling_.tile_keys < keys.end) {
          attention_.prefetch(item.block, tile_at(keys, first + tiling_.tile_keys));
        } else {
          next = member.claim_own();
          const Item later = next == Team::kNoItem ? Item{} : tiling_.item(plan_, next);
          attention_.prefetch(later.block, tile_at(later.keys, later.keys.begin));
        }
        attention_.attend(tile_at(keys, first));
      }
      if (attention_.saw_keys()) stack_.push(leaf);
    }
    return next;
  }

  const Tiling& tiling_;
  const Plan& plan_;
  BlockAttention attention_;
  LeafStack stack_;
};

int64_t worker_bytes(const Tiling& tiling, const Plan& plan) {
  Arena arena;
  const Worker measured(tiling, plan, arena);
  return arena.used();
}

}  // namespace

int64_t workspace_bytes(const Tiling& tiling, const Plan& plan) {
  Arena arena;
  const ItemTree measured(tiling, plan, arena);
  return arena.skip(plan.threads * worker_bytes(tiling, plan)).needed();
}

Outcome run(const Tiling& tiling, const Plan& plan, std::byte* workspace, Team& team) {
  Arena shared(workspace);
  const ItemTree tree(tiling, plan, shared);
  tree.reset(plan.key_splits == 1 ? plan.threads : plan.items);
  const int64_t bytes = worker_bytes(tiling, plan);
  return team.run([&](Team::Member member) {
    Arena arena = shared.skip(member.number() * bytes);
    Worker(tiling, plan, arena).work(member, tree);
  });
}

}  // namespace kvattn::cpu
