// Copies rows of the cache to shared memory, as they are, while other work goes on. Each wave
// stages its own share of a tile's keys, so it waits for no other.
//
// Copies are in aligned pieces of 16 bytes, so one may start before its row, where it cannot fault.
// None reads past its row. A staged row has zeros up to a whole run, and if it is of floats, it is
// aligned. A key that no row sees is not copied, and is all zeros.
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
  static_assert(kWaveKeys * G::kWaves == G::kKeys && G::kLanes % kWaveKeys == 0);

  // Commits once, even for a tile beyond the span.
  static KVATTN_DEVICE void request(const AttentionArguments& call, const Place<G>& place,
                                    const CacheHead& head, const Span<G>& span, int tile,
                                    int buffer) {
    Matrix::sync_wave();  // the buffer has been read
    if (tile < span.tiles()) {
      const int first = place.wave * kWaveKeys + place.lane() / kRowLanes;
      if (head.is_contiguous() && Span<G>::template are_seen<kWaveKeys>(tile, place.wave)) {
        const std::byte* from = head.in_sequence(span.first_key(tile) + first);
        copy<kRounds>(call, place, head.cache, from, true, buffer * G::kKeys + first);
      } else {
        KVATTN_ROLLED
        for (int key = first; key < first + kWaveKeys; key += kRoundKeys) {
          const bool is_seen = Span<G>::is_seen(tile, key);
          const std::byte* from = is_seen ? head.locate(span.first_key(tile) + key) : head.data;
          copy<1>(call, place, head.cache, from, is_seen, buffer * G::kKeys + key);
        }
      }
    }
    Matrix::commit_copies();
  }

  // Once a buffer has arrived, moves any misaligned rows of floats to the start of their places.
  static KVATTN_DEVICE void align(const AttentionArguments& call, const Place<G>& place,
                                  const Cache& cache, int buffer) {
    if (cache.alignment == kPiece || !is_float(cache)) return;
    const int lane = place.lane();
    KVATTN_ROLLED
    for (int i = 0; i < kWaveKeys; ++i) {
      const int key = place.wave * kWaveKeys + i;
      const int start = (buffer * G::kKeys + key) * call.staging.row_bytes;
      const std::byte* from = row(buffer, key);
      KVATTN_ROLLED
      for (int first = 0; first < padded_bytes(cache); first += 4 * G::kLanes) {
        const int at = first + 4 * lane;
        const Word word = at < padded_bytes(cache) ? load_words<1>(from + at)[0] : 0;
        Matrix::sync_wave();
        if (at < padded_bytes(cache)) store(G::staging() + start + at, word);
      }
      if (lane == 0) G::staged_at()[buffer * G::kKeys + key] = start;
    }
    Matrix::sync_wave();
  }

  static KVATTN_DEVICE std::byte* row(int buffer, int key) {
    return G::staging() + G::staged_at()[buffer * G::kKeys + key];
  }

 private:
  static constexpr int kPiece = 16;
  static constexpr int kRowLanes = std::max(4, G::kLanes / kWaveKeys);
  static constexpr int kRoundKeys = G::kLanes / kRowLanes, kRounds = kWaveKeys / kRoundKeys;

  // kRowLanes threads share out `Rows` rows. Those are 8 keys apart, and so are aligned alike.
  template <int Rows>
  static KVATTN_DEVICE void copy(const AttentionArguments& call, const Place<G>& place,
                                 const Cache& cache, const std::byte* from, bool is_seen, int row) {
    static_assert(Rows == 1 || kRoundKeys == 8);
    const int early = misalignment(from, kPiece);
    const int start = row * call.staging.row_bytes;
    const int step = kRoundKeys * call.staging.row_bytes;
    KVATTN_UNROLL
    for (int i = 0; i < Rows && place.lane() % kRowLanes == 0; ++i)
      G::staged_at()[row + i * kRoundKeys] = start + i * step + early;
    const int skipped = place.lane() % kRowLanes * kPiece;
    from += skipped - early;
    int left = is_seen ? early + cache.row_bytes - skipped : 0;
    KVATTN_ROLLED
    for (int to = start + skipped; to < start + early + padded_bytes(cache);
         to += kRowLanes * kPiece, from += kRowLanes * kPiece, left -= kRowLanes * kPiece) {
      KVATTN_UNROLL
      for (int i = 0; i < Rows; ++i) {
        Matrix::start_copy(G::staging() + (to + i * step),
                           from + i * kRoundKeys * cache.token_stride, clamped(left, 0, kPiece));
      }
    }
  }

  static KVATTN_DEVICE bool is_float(const Cache& cache) { return cache.block.bytes <= 4; }
  static KVATTN_DEVICE int padded_bytes(const Cache& cache) {
    return is_float(cache) ? ((cache.size + kRun - 1) & -kRun) * cache.block.bytes
                           : cache.row_bytes;
  }
};

}  // namespace
}  // namespace kvattn::simt
