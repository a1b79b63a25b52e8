// Two ways for a tile's bytes to travel while the matrix units work: to registers, or by
// asynchronous copy to shared memory. Keys that no row sees are skipped, and come out as zeros.
#pragma once

#include "backends/simt/kernels/staging.h"

namespace kvattn::simt {
namespace {

// Threads run along the units of a pair of keys, so reads are contiguous.
template <class G>
class RegisterFetcher {
  // A unit of two neighbouring keys.
  struct Slot {
    static constexpr int kCount = G::kKeys / 2 * G::kUnits;

    int key, unit;
    bool exists;

    KVATTN_DEVICE Slot(int thread, int number) {
      const auto index = static_cast<unsigned>(number * G::kThreads + thread);
      key = static_cast<int>(index / G::kUnits * 2);
      unit = static_cast<int>(index % G::kUnits);
      exists = kCount % G::kThreads == 0 || index < kCount;
    }
  };

 public:
  KVATTN_DEVICE void request(const AttentionArguments& /*call*/, const Place<G>& /*place*/,
                             const CacheHead& head, const Span<G>& span, int tile, int /*buffer*/) {
    const int thread = G::fresh_thread();
    with_bytes_of(head.cache.block, [&]<class Bytes>(Bytes) KVATTN_LAMBDA {
      KVATTN_UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) {
        const Slot slot(thread, i / 2);
        const int key = slot.key + i % 2;
        Raw& raw = raws_[i / 2][i % 2] = {};
        if (slot.exists && slot.unit * kUnit < head.cache.size && Span<G>::is_seen(tile, key))
          raw = Bytes::fetch(head.cache, head.locate(span.first_key(tile) + key), slot.unit);
      }
    });
  }

  // Calls use(key, unit, raws, is_padding) for the thread's share. Each Raw is kKeyStep keys and
  // kUnitStep units on from the last. Padding may hold other values of its key, and must count for
  // nothing.
  static constexpr int kKeyStep = 1, kUnitStep = 0;
  template <int Id, bool /*Unrolled*/, class Use>
  KVATTN_DEVICE void for_each(const Place<G>& /*place*/, int thread, const Cache& cache,
                              int /*buffer*/, Use use) {
    // Or else the compiler unpacks in every format at once, ahead of a loop that seldom repeats.
    KVATTN_UNROLL
    for (int i = 0; i < 2 * kSlots * Units<Id>::kWords; ++i) {
      Word& word = raws_[i / 2 % kSlots][i % 2][i / 2 / kSlots];
      word = opaque(static_cast<int>(word));
    }
    KVATTN_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (const Slot slot(thread, i); slot.exists)
        use(slot.key, slot.unit, raws_[i], slot.unit * kUnit >= cache.size);
    }
  }

  KVATTN_DEVICE void wait(const AttentionArguments& /*call*/, const Place<G>& /*place*/,
                          Side /*side*/, int /*buffer*/) const {}

 private:
  static constexpr int kSlots = (Slot::kCount + G::kThreads - 1) / G::kThreads;
  std::array<std::array<Raw, 2>, kSlots> raws_;
};

// A lane takes a run of one key, whose units share a scale. Neighbouring lanes take different keys,
// which lie in different banks.
template <class G>
class StagingFetcher {
  static constexpr int kWaveKeys = Staging<G>::kWaveKeys, kRunUnits = kRun / kUnit;

 public:
  KVATTN_DEVICE void request(const AttentionArguments& call, const Place<G>& place,
                             const CacheHead& head, const Span<G>& span, int tile,
                             int buffer) const {
    Staging<G>::request(call, place, head, span, tile, buffer);
  }

  // Padding repeats the key's first run.
  static constexpr int kKeyStep = 0, kUnitStep = 1;
  template <int Id, bool Unrolled, class Use>
  KVATTN_DEVICE void for_each(const Place<G>& place, int thread, const Cache& cache, int buffer,
                              Use use) const {
    const int lane = thread % G::kLanes;
    const int key = place.wave * kWaveKeys + lane % kWaveKeys;
    const std::byte* row = Staging<G>::row(buffer, key);
    constexpr int kRuns = G::kSize / kRun;
    constexpr int kStep = G::kLanes / kWaveKeys;
    const auto use_run = [&](int run) KVATTN_LAMBDA {
      const bool is_padding = run * kRun >= cache.size;
      const int source = opaque(is_padding ? 0 : run) * kRunUnits;
      // Units of floats share nothing, and take more registers.
      constexpr int kTogether = Units<Id>::kBlockUnits > 1 ? kRunUnits
                                : Id == KVA_FORMAT_F32     ? 1
                                                           : 2;
      KVATTN_UNROLL
      for (int first = 0; first < kRunUnits; first += kTogether) {
        std::array<Raw, kTogether> raws;
        KVATTN_UNROLL
        for (int i = 0; i < kTogether; ++i) raws[i] = Units<Id>::staged(row, source + first + i);
        use(key, run * kRunUnits + first, raws, is_padding);
      }
    };
    if constexpr (Unrolled) {
      KVATTN_UNROLL
      for (int first = 0; first < kRuns; first += kStep) use_run(first | lane / kWaveKeys);
    } else {
      KVATTN_ROLLED
      for (int run = lane / kWaveKeys; run < kRuns; run += kStep) use_run(run);
    }
  }

  KVATTN_DEVICE void wait(const AttentionArguments& call, const Place<G>& place, Side side,
                          int buffer) const {
    Staging<G>::wait(call, place, side, buffer);
  }
};

template <class G>
using Fetcher = std::conditional_t<G::kStages, StagingFetcher<G>, RegisterFetcher<G>>;

}  // namespace
}  // namespace kvattn::simt
