// Two ways for a tile's bytes to travel while the matrix units work: to registers, or by
// asynchronous copy to shared memory. Keys that no row sees are never read, and come out as zeros.
//
// Threads run along the units of a pair of keys, so reads are contiguous.
#pragma once

#include "backends/simt/kernels/span.h"

namespace kvattn::simt {
namespace {

// One head of K or V in one sequence. Kernels know no other way to a key.
struct CacheHead {
  const Cache& cache;
  const Sequences& sequences;
  int batch;
  const std::byte* data;

  KVATTN_DEVICE CacheHead(const Cache& given, const Sequences& all, const Item& item)
      : cache(given),
        sequences(all),
        batch(item.batch),
        data(given.row(all.block_table.data != nullptr ? 0 : item.batch,
                       item.group / given.groups_per_head, 0)) {}

  [[nodiscard]] KVATTN_DEVICE const std::byte* locate(int key) const {
    if (sequences.block_table.data == nullptr) return data + key * cache.token_stride;
    const auto tokens = static_cast<unsigned>(sequences.page_tokens);
    const int64_t entry = int64_t{batch} * sequences.table_width + key / tokens;
    return data + cache.offset(load_index(sequences.block_table, entry), 0, key % tokens);
  }
};

// A unit of two neighbouring keys. Threads share out `Keys` keys from `first` on.
template <class G, int Threads, int Keys>
struct SlotOf {
  static constexpr int kCount = Keys / 2 * G::kUnits;
  static constexpr int kPerThread = (kCount + Threads - 1) / Threads;

  int key, unit;
  bool exists;

  KVATTN_DEVICE SlotOf(int first, int thread, int number) {
    const auto index = static_cast<unsigned>(number * Threads + thread);
    key = first + static_cast<int>(index / G::kUnits * 2);
    unit = static_cast<int>(index % G::kUnits);
    exists = kCount % Threads == 0 || index < kCount;
  }
};

using RawPair = std::array<Raw, 2>;

template <class G>
class RegisterFetcher {
 public:
  using Slot = SlotOf<G, G::kThreads, G::kKeys>;

  KVATTN_DEVICE void request(const AttentionArguments& /*call*/, const Place<G>& /*place*/,
                             const CacheHead& head, const Span<G>& span, int tile) {
    const int thread = fresh_thread_index();
    with_bytes_of(head.cache.block, [&]<class Bytes>(Bytes) KVATTN_LAMBDA {
      KVATTN_UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) {
        const Slot slot(0, thread, i / 2);
        const int key = slot.key + i % 2;
        Raw& raw = raws_[i / 2][i % 2] = {};
        if (slot.exists && slot.unit * kUnit < head.cache.size && Span<G>::is_seen(tile, key))
          raw = Bytes::fetch(head.cache, head.locate(span.first_key(tile) + key), slot.unit);
      }
    });
  }

  // Calls use(slot, pair) for each of the thread's slots.
  template <int Id, class Use>
  KVATTN_DEVICE void for_each(const Place<G>& /*place*/, const Cache& /*cache*/, Use use) {
    // Or else the compiler unpacks in every format at once, ahead of a loop that seldom repeats.
    KVATTN_UNROLL
    for (int i = 0; i < 2 * kSlots * Units<Id>::kWords; ++i) {
      Word& word = raws_[i / 2 % kSlots][i % 2][i / 2 / kSlots];
      word = opaque(static_cast<int>(word));
    }
    const int thread = fresh_thread_index();
    KVATTN_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (const Slot slot(0, thread, i); slot.exists) use(slot, raws_[i]);
    }
  }

  KVATTN_DEVICE void wait() const {}

 private:
  static constexpr int kSlots = Slot::kPerThread;
  std::array<RawPair, kSlots> raws_;
};

// Each wave has keys of its own, so it waits for no other.
template <class G>
class StagingFetcher {
  static constexpr int kWaveKeys = G::kKeys / G::kWaves;
  static_assert(kWaveKeys % 2 == 0 && kWaveKeys * G::kWaves == G::kKeys);

 public:
  using Slot = SlotOf<G, G::kLanes, kWaveKeys>;

  KVATTN_DEVICE void request(const AttentionArguments& call, const Place<G>& place,
                             const CacheHead& head, const Span<G>& span, int tile) const {
    const int lane = place.lane();
    KVATTN_ROLLED
    for (int i = lane / kRowLanes; i < kWaveKeys; i += G::kLanes / kRowLanes) {
      const int key = place.wave * kWaveKeys + i;
      int at = -1;
      if (Span<G>::is_seen(tile, key)) {
        at = key * call.staged_row_bytes;
        const std::byte* row = head.locate(span.first_key(tile) + key);
        const int early = misalignment(row, 4);  // copies are of whole words
        copy_row(G::staging() + at, row - early, early + head.cache.row_bytes, head.cache.alignment,
                 lane % kRowLanes);
        at += early;
      }
      if (lane % kRowLanes == 0) G::staged_at()[key] = at;
    }
  }

  template <int Id, class Use>
  KVATTN_DEVICE void for_each(const Place<G>& place, const Cache& cache, Use use) const {
    const int lane = place.lane();
    KVATTN_ROLLED
    for (int i = 0; i < Slot::kPerThread; ++i) {
      const Slot slot(place.wave * kWaveKeys, lane, i);
      if (!slot.exists) break;
      RawPair pair{};
      KVATTN_UNROLL
      for (int key = 0; key < 2; ++key) {
        const int at = G::staged_at()[slot.key + key];
        if (at >= 0 && slot.unit * kUnit < cache.size)
          pair[key] = Units<Id>::fetch(cache, G::staging() + at, slot.unit);
      }
      use(slot, pair);
    }
  }

  KVATTN_DEVICE void wait() const { G::Matrix::wait_for_copies(); }

 private:
  static constexpr int kRowLanes = std::max(8, G::kLanes / kWaveKeys);

  template <int Bytes = 16>
  static KVATTN_DEVICE void copy_row(std::byte* to, const std::byte* from, int bytes, int alignment,
                                     int lane) {
    if constexpr (Bytes > 4) {
      if (alignment < Bytes) return copy_row<Bytes / 2>(to, from, bytes, alignment, lane);
    }
    KVATTN_ROLLED
    for (int at = lane * Bytes; at < bytes; at += kRowLanes * Bytes)
      G::Matrix::template start_copy<Bytes>(to + at, from + at, least(Bytes, bytes - at));
  }
};

template <class G>
using Fetcher = std::conditional_t<G::kStages, StagingFetcher<G>, RegisterFetcher<G>>;

}  // namespace
}  // namespace kvattn::simt
