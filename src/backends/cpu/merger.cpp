#include "backends/cpu/merger.h"

#include <memory>

namespace kvattn::cpu {
namespace {

// How far up two leaves' paths meet.
int meeting_height(int64_t a, int64_t b) { return std::bit_width(static_cast<uint64_t>(a ^ b)); }

}  // namespace

PartialStore::PartialStore(const Kernels& kernels, int64_t count, int64_t rows, int padded,
                           Arena& arena)
    : kernels_(kernels),
      padded_(padded),
      weight_stride_(round_up(rows, kCacheLine / sizeof(Weight))),
      sum_stride_(rows * padded),
      weights_(arena.take<Weight>(count * weight_stride_)),
      sums_(arena.take<float>(count * sum_stride_)) {}

void PartialStore::merge(const PartialRows& into, const PartialRows& later, int64_t rows) const {
  kernels_.merge_rows(into.weights, into.sums, later.weights, later.sums, static_cast<int>(rows),
                      padded_);
}

void LeafStack::begin(const PartialRows& result, int64_t rows) {
  result_ = result;
  rows_ = rows;
  size_ = 0;
}

void LeafStack::merge_top() {
  --size_;
  store_.merge(at(size_ - 1), at(size_), rows_);
}

PartialRows LeafStack::place_for(int64_t leaf) {
  while (size_ >= 2 && meeting_height(leaves_[size_ - 2], leaves_[size_ - 1]) <
                           meeting_height(leaves_[size_ - 1], leaf)) {
    merge_top();
  }
  return at(size_);
}

bool LeafStack::finish() {
  while (size_ >= 2) merge_top();
  return size_ > 0;
}

void ItemTree::reset(int64_t slots) const { std::uninitialized_value_construct_n(nodes_, slots); }

// Merging into nothing changes no bit.
void ItemTree::merge(int64_t into, int64_t later, int64_t rows) const {
  if (!nodes_[later].saw_keys) return;
  if (!std::exchange(nodes_[into].saw_keys, true)) store_[into].clear(rows, store_.padded());
  store_.merge(store_[into], store_[later], rows);
}

bool ItemTree::deliver(int64_t first_slot, Range subtrees, int64_t subtree, int64_t rows,
                       bool saw_keys) const {
  const auto slot_of = [&](int64_t number) {
    return first_slot + std::max<int64_t>(number - subtrees.begin, 0);
  };
  nodes_[slot_of(subtree)].saw_keys = saw_keys;
  for (int height = 0; height < meeting_height(subtrees.begin, subtrees.end - 1); ++height) {
    const int64_t left = round_down(subtree, int64_t{2} << height);
    const int64_t right = left + (int64_t{1} << height);
    if (right <= subtrees.begin || right >= subtrees.end) continue;
    if (!nodes_[slot_of(right)].half_done.exchange(true, std::memory_order_acq_rel)) return false;
    merge(slot_of(left), slot_of(right), rows);
  }
  if (!nodes_[first_slot].saw_keys) store_[first_slot].clear(rows, store_.padded());
  return true;
}

}  // namespace kvattn::cpu
