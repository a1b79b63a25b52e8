#include "backends/cpu/merger.h"

#include <memory>

namespace kvattn::cpu {
namespace {

constexpr int64_t kStateFloats = sizeof(SoftmaxState) / sizeof(float);
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

// How far up two leaves' paths meet.
int meeting_height(int64_t a, int64_t b) { return std::bit_width(static_cast<uint64_t>(a ^ b)); }

}  // namespace

// Each result has its sums, and then its states up to the end of a cache line.
PartialStore::PartialStore(const Tiling& tiling, int64_t count, int64_t rows, Arena& arena)
    : kernels_(tiling.kernels),
      padded_(padded_size(tiling.problem.v.size)),
      floats_(arena.take<float>(rows * (padded_ + kStateFloats) + count * kLineFloats)) {}

PartialRows PartialStore::at(int64_t index, int64_t rows_of_each) const {
  float* sums = floats_ + index * round_up(rows_of_each * (padded_ + kStateFloats), kLineFloats);
  return {reinterpret_cast<SoftmaxState*>(sums + rows_of_each * padded_), sums};
}

void PartialStore::merge(const PartialRows& into, const PartialRows& later, int64_t rows) const {
  kernels_.merge_rows(into.states, into.sums, later.states, later.sums, static_cast<int>(rows),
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

ItemTree::ItemTree(const Tiling& tiling, const Plan& plan, Arena& arena)
    : store_(tiling, Tiling::kSlotsPerThread * plan.threads, tiling.slot_rows * plan.threads,
             arena),
      slot_rows_(plan.groups_per_item * plan.rows_per_item),
      nodes_(arena.take<Node>(Tiling::kSlotsPerThread * plan.threads)) {}

void ItemTree::reset(int64_t slots) const { std::uninitialized_value_construct_n(nodes_, slots); }

// Merging into nothing changes no bit.
void ItemTree::merge(int64_t into, int64_t later, int64_t rows) const {
  if (!nodes_[later].saw_keys) return;
  if (!std::exchange(nodes_[into].saw_keys, true)) (*this)[into].clear(rows, store_.padded());
  store_.merge((*this)[into], (*this)[later], rows);
}

bool ItemTree::deliver(int64_t first_slot, Range splits, int64_t split, int64_t rows,
                       bool saw_keys) const {
  const auto slot_of = [&](int64_t number) {
    return first_slot + std::max<int64_t>(number - splits.begin, 0);
  };
  nodes_[slot_of(split)].saw_keys = saw_keys;
  for (int height = 0; height < meeting_height(splits.begin, splits.end - 1); ++height) {
    const int64_t left = round_down(split, int64_t{2} << height);
    const int64_t right = left + (int64_t{1} << height);
    if (right <= splits.begin || right >= splits.end) continue;
    if (!nodes_[slot_of(right)].half_done.exchange(true, std::memory_order_acq_rel)) return false;
    merge(slot_of(left), slot_of(right), rows);
  }
  if (!nodes_[first_slot].saw_keys) (*this)[first_slot].clear(rows, store_.padded());
  return true;
}

}  // namespace kvattn::cpu
