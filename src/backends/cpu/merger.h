// How partial results are joined. The keys are cut into leaves at fixed positions, and leaves merge
// as in a binary tree over those positions. A work item is any subtree.
#pragma once

#include <atomic>

#include "backends/cpu/plan.h"

namespace kvattn::cpu {

// A RowBlock's result over some keys.
struct PartialRows {
  SoftmaxState* states;
  float* sums;  // [row][padded]

  void clear(int64_t rows, int padded) const {
    std::fill_n(states, rows, SoftmaxState{});
    std::fill_n(sums, rows * padded, 0.0F);
  }
};

// Room for up to `count` equally large partial results, with `rows` rows among them.
class PartialStore {
 public:
  PartialStore(const Tiling& tiling, int64_t count, int64_t rows, Arena& arena);

  [[nodiscard]] PartialRows at(int64_t index, int64_t rows_of_each) const;
  // `later` holds later keys than `into`.
  void merge(const PartialRows& into, const PartialRows& later, int64_t rows) const;
  [[nodiscard]] int padded() const { return padded_; }

 private:
  const Kernels& kernels_;
  int padded_;
  float* floats_;
};

// Merges the leaves of one item, which come in order. Those that no row sees may be left out.
class LeafStack {
 public:
  LeafStack(const Tiling& tiling, Arena& arena)
      : store_(tiling, Tiling::kMaxStackDepth, tiling.stack_rows, arena) {}

  void begin(const PartialRows& result, int64_t rows);
  // Where the result goes for the leaf that starts at a key. It counts only if push() follows.
  PartialRows place_for(int64_t leaf);
  void push(int64_t leaf) { leaves_[size_++] = leaf; }
  // Returns whether there was any leaf. If not, the result has not been written.
  bool finish();

 private:
  [[nodiscard]] PartialRows at(int index) const {
    return index == 0 ? result_ : store_.at(index - 1, rows_);
  }
  void merge_top();

  PartialStore store_;
  PartialRows result_{};
  int64_t rows_ = 0;
  int size_ = 0;
  std::array<int64_t, Tiling::kMaxStackDepth + 1> leaves_{};  // the first of each entry
};

// Merges items, in any order and without waiting: of two siblings, the later to finish goes on.
class ItemTree {
 public:
  ItemTree(const Tiling& tiling, const Plan& plan, Arena& arena);

  void reset(int64_t slots) const;
  [[nodiscard]] PartialRows operator[](int64_t slot) const { return store_.at(slot, slot_rows_); }

  // A block's items are its `splits` of the keys, and have the slots from `first_slot` on.
  // Returns true to the one caller that completes the block, whose result is then in that slot.
  [[nodiscard]] bool deliver(int64_t first_slot, Range splits, int64_t split, int64_t rows,
                             bool saw_keys) const;

 private:
  struct alignas(kCacheLine) Node {
    std::atomic<bool> half_done{false};  // of the merge whose later half begins at this slot
    bool saw_keys = false;
  };

  void merge(int64_t into, int64_t later, int64_t rows) const;

  PartialStore store_;
  int64_t slot_rows_;
  Node* nodes_;
};

}  // namespace kvattn::cpu
