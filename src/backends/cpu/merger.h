// How decode joins partial results. The keys are cut into leaves at fixed positions, and leaves
// merge as in a binary tree over their numbers. A work item is any subtree, so the size of items
// can follow the thread count without changing a bit.
#pragma once

#include <atomic>

#include "backends/cpu/streamer.h"

namespace kvattn::cpu {

// Keeps the workspace flat: beyond 2^kTreeDepth leaves, they grow instead.
inline constexpr int kTreeDepth = 14;

// Room for equally large partial results.
class PartialStore {
 public:
  PartialStore(const Kernels& kernels, int64_t count, int64_t rows, int padded, Arena& arena);

  [[nodiscard]] PartialRows operator[](int64_t index) const {
    return {weights_ + index * weight_stride_, sums_ + index * sum_stride_};
  }
  // `later` holds later keys than `into`.
  void merge(const PartialRows& into, const PartialRows& later, int64_t rows) const;
  [[nodiscard]] int padded() const { return padded_; }

 private:
  const Kernels& kernels_;
  int padded_;
  int64_t weight_stride_, sum_stride_;
  Weight* weights_;
  float* sums_;
};

// Merges the leaves of one item, which come in order. Those that no row sees may be left out.
class LeafStack {
 public:
  LeafStack(const Kernels& kernels, int64_t most_rows, int padded, Arena& arena)
      : store_(kernels, kTreeDepth, most_rows, padded, arena) {}

  void begin(const PartialRows& result, int64_t rows);
  // Where the leaf's result goes. It counts only if push() follows.
  PartialRows place_for(int64_t leaf);
  void push(int64_t leaf) { leaves_[size_++] = leaf; }
  // Returns whether there was any leaf. If not, the result has not been written.
  bool finish();

 private:
  [[nodiscard]] PartialRows at(int index) const { return index == 0 ? result_ : store_[index - 1]; }
  void merge_top();

  PartialStore store_;
  PartialRows result_{};
  int64_t rows_ = 0;
  int size_ = 0;
  std::array<int64_t, kTreeDepth + 1> leaves_{};  // the first of each entry
};

// Merges items, in any order and without waiting: of two siblings, the later to finish goes on.
class ItemTree {
 public:
  ItemTree(const Kernels& kernels, int64_t slots, int64_t most_rows, int padded, Arena& arena)
      : store_(kernels, slots, most_rows, padded, arena), nodes_(arena.take<Node>(slots)) {}

  void reset(int64_t slots) const;
  [[nodiscard]] PartialRows operator[](int64_t slot) const { return store_[slot]; }

  // A block's items are the subtrees numbered `subtrees`, and have the slots from `first_slot` on.
  // Returns true to the one caller that completes the block, whose result is then in that slot.
  [[nodiscard]] bool deliver(int64_t first_slot, Range subtrees, int64_t subtree, int64_t rows,
                             bool saw_keys) const;

 private:
  struct alignas(kCacheLine) Node {
    std::atomic<bool> half_done{false};  // of the merge whose later half begins at this slot
    bool saw_keys = false;
  };

  void merge(int64_t into, int64_t later, int64_t rows) const;

  PartialStore store_;
  Node* nodes_;
};

}  // namespace kvattn::cpu
