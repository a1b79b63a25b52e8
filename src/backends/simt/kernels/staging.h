// Copies rows of the cache to shared memory, as they are, while other work goes on. Each wave
// stages its own share of a tile's keys, so it waits for no other.
//
// Copies are in aligned pieces of 16 bytes, so one may start before its row, where it cannot fault.
// None reads past its row. A staged row has zeros up to a whole run, and if it is of floats, it is
// aligned. A key that no row sees is not copied, and is all zeros.
//
// One instruction takes whole rows. With a row cut among several, an H100 reads a third slower.
#pragma once

#include "backends/simt/kernels/cache_head.h"
#include "backends/simt/kernels/span.h"

namespace kvattn::simt {
namespace {

template <class G>
class Staging {
  using Matrix = typename G::Matrix;

 public:
  static constexpr int kWaveKeys = G::kKeys / G::kWaves;
  static_assert(kWaveKeys == G::kTiling.staged_keys() && G::kLanes % kWaveKeys == 0);

  // Commits once, even for a tile beyond the span.
  static KVATTN_DEVICE void request(const AttentionArguments& call, const Place<G>& place,
                                    const CacheHead& head, const Span<G>& span, int tile,
                                    int buffer) {
    Matrix::sync_wave();  // the buffer has been read
    if (tile < span.tiles()) {
      // Each of the first lanes finds one key.
      const int lane = place.lane();
      const int key = place.wave * kWaveKeys + lane % kWaveKeys;
      const bool is_seen = Span<G>::is_seen(tile, key);
      const std::byte* found = is_seen ? head.locate(span.first_key(tile) + key) : nullptr;
      const int pitch = call.staging.pitch;
      const int row = buffer * G::kKeys + key;
      if (lane < kWaveKeys) G::staged_at()[row] = row * pitch + misalignment(found, kPiece);

      const RowCopies& copies = call.staging.of(head.side);
      const int start = (buffer * G::kKeys + place.wave * kWaveKeys) * pitch;
      const int step = G::kLanes >> copies.lane_bits;
      int own = lane >> copies.lane_bits;
      if (copies.are_alike != 0 && Matrix::vote(!is_seen) == 0) {
        copy<true>(call, head, lane, Matrix::from_lane(found, own), start + own * pitch);
      } else {
        KVATTN_ROLLED
        for (int first = 0; first < kWaveKeys; first += step, own += step)
          copy<false>(call, head, lane, Matrix::from_lane(found, own), start + own * pitch);
      }
    }
    Matrix::commit_copies();
  }

  // Until all but the wave's latest request have arrived, or all of them if there is one buffer.
  // Then moves any misaligned rows of floats to the start of their places.
  static KVATTN_DEVICE void wait(const AttentionArguments& call, const Place<G>& place,
                                 const CacheHead& head, int buffer) {
    Matrix::template wait_for_copies<G::kTiling.staging_buffers() == 1 ? 0 : 1>();
    const RowCopies& copies = call.staging.of(head.side);
    if (copies.need_aligning == 0) return;
    const int lane = place.lane();
    KVATTN_ROLLED
    for (int i = 0; i < kWaveKeys; ++i) {
      const int key = place.wave * kWaveKeys + i;
      const int start = (buffer * G::kKeys + key) * call.staging.pitch;
      const std::byte* from = row(buffer, key);
      KVATTN_ROLLED
      for (int first = 0; first < copies.padded_bytes; first += 4 * G::kLanes) {
        const int at = first + 4 * lane;
        const Word word = at < copies.padded_bytes ? load_words<1>(from + at)[0] : 0;
        Matrix::sync_wave();
        if (at < copies.padded_bytes) store(G::staging() + start + at, word);
      }
      if (lane == 0) G::staged_at()[buffer * G::kKeys + key] = start;
    }
    Matrix::sync_wave();
  }

  static KVATTN_DEVICE std::byte* row(int buffer, int key) {
    return G::staging() + G::staged_at()[buffer * G::kKeys + key];
  }

 private:
  // The lane's pieces of one row, which is null if unseen. With `All`, also those of the later rows
  // that fall to the lane.
  template <bool All>
  static KVATTN_DEVICE void copy(const AttentionArguments& call, const CacheHead& head, int lane,
                                 const std::byte* row, int start) {
    constexpr int kTogether = All ? G::kTiling.copies_together() : 1;
    const RowCopies& copies = call.staging.of(head.side);
    const int row_lanes = 1 << copies.lane_bits;
    const int step = G::kLanes >> copies.lane_bits;
    const int early = misalignment(row, kPiece);
    const int end = All || row != nullptr ? early + head.cache.row_bytes : 0;
    KVATTN_ROLLED
    for (int at = (lane & (row_lanes - 1)) * kPiece; at < early + copies.padded_bytes;
         at += row_lanes * kPiece) {
      const int count = clamped(end - at, 0, kPiece);
      const std::byte* from = (All || row != nullptr ? row : head.data) + (at - early);
      if (!All) from -= misalignment(from, kPiece);
      std::byte* to = G::staging() + (start + at);
      int left = All ? kWaveKeys : 0;
      KVATTN_ROLLED
      do {
        KVATTN_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          Matrix::start_copy(to, from, count);
          from += copies.step_bytes;
          to += step * call.staging.pitch;
        }
        left -= step * kTogether;
      } while (left > 0);
    }
  }
};

}  // namespace
}  // namespace kvattn::simt
