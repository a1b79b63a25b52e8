// Decodes K and V into the tiles that the products read.
//
// Tiles of f16 hold values times 2^-shift, where the shift grows whenever a tile would overflow,
// and that tile is decoded again. K also has a reference key taken off; see reference.h.
#pragma once

#include "backends/simt/kernels/fetchers.h"
#include "backends/simt/kernels/reference.h"

namespace kvattn::simt {
namespace {

// Scaled magnitudes stay below 2^14, so that a difference of two fits as well.
inline constexpr int kOverflowExponent = 14;
inline constexpr int kFreshExponent = 12;
inline constexpr Word kExponentStep = 0x00800000;

// A format with f16's range is scaled up only to keep small values out of the subnormals. gfx90a
// flushes those, so there it clears them all, though more tiles then have to be decoded again.
KVATTN_DEVICE int first_shift(kva_format format, bool flushes) {
  if (format == KVA_FORMAT_F32 || format == KVA_FORMAT_BF16) return -100;
  return flushes ? -10 : -6;
}

enum class Side { keys, values };

template <class G>
class Tiles {
  using Slot = typename Fetcher<G>::Slot;
  static constexpr bool kFlushes = G::kTiling.family == Family::mfma;

 public:
  KVATTN_DEVICE Tiles(const AttentionArguments& call, const Place<G>& place, const Item& item,
                      const Span<G>& span)
      : call_(call),
        place_(place),
        span_(span),
        keys_(call.k, call.sequences, item),
        values_(call.v, call.sequences, item),
        key_shift_(G::kInHalves ? first_shift(call.k.format, kFlushes) : 0),
        value_shift_(G::kInHalves ? first_shift(call.v.format, kFlushes) : 0) {}

  // Needs a barrier before anything else.
  static KVATTN_DEVICE void clear() {
    if (thread_index() == 0) *G::notes() = {};
    Reference<G>::clear();
  }

  // What an entry of 1 in a tile stands for.
  [[nodiscard]] KVATTN_DEVICE float key_unit() const { return power_of_two(key_shift_); }
  [[nodiscard]] KVATTN_DEVICE float value_unit() const { return power_of_two(value_shift_); }

  KVATTN_DEVICE void request_keys(int tile) { fetcher_.request(call_, place_, keys_, span_, tile); }
  KVATTN_DEVICE void request_values(int tile) {
    if (call_.values_in_keys == 0) fetcher_.request(call_, place_, values_, span_, tile);
  }

  // Each of these decodes what was last requested, and ends with a barrier.
  KVATTN_DEVICE void decode_keys() {
    while (true) {
      const int grown = decode<Side::keys>(call_.k, key_shift_);
      if (grown == 0) return;
      Reference<G>::scale(power_of_two(-grown));
      barrier();
    }
  }
  // Returns what sums of earlier tiles shrink by.
  KVATTN_DEVICE float decode_values() {
    const int before = value_shift_;
    while (decode<Side::values>(call_.v, value_shift_) != 0) {
    }
    return power_of_two(before - value_shift_);
  }

  [[nodiscard]] static KVATTN_DEVICE bool has_faulty_values() {
    return wave_uniform(G::notes()->has_faulty_values) != 0;
  }

  // 0 * NaN would reach rows that do not see a key. So this zeroes the values that are not finite,
  // and calls spoil(key) for each key that had one.
  template <class Spoil>
  static KVATTN_DEVICE void quarantine_values(Spoil spoil) {
    Notes& notes = *G::notes();
    KVATTN_ROLLED
    for (int i = fresh_thread_index(); i < G::kKeys * G::kSize; i += G::kThreads) {
      const int key = i % G::kKeys;
      auto& value = G::values()[G::kTransposesValues ? i / G::kKeys * G::kValueStride + key
                                                     : key * G::kValueStride + i / G::kKeys];
      if constexpr (G::kInHalves) {
        if (is_finite(low_half(value))) continue;
      } else {
        if (is_finite(value)) continue;
      }
      value = 0;
      atomic_or(&notes.faulty_keys[key / 32], 1U << key % 32);
    }
    barrier();
    KVATTN_ROLLED
    for (int key = 0; key < G::kKeys; ++key) {
      if ((notes.faulty_keys[key / 32] >> key % 32 & 1) != 0) spoil(key);
    }
    barrier();
    if (thread_index() != 0) return;
    notes.has_faulty_values = 0;
    notes.faulty_keys = {};
  }

 private:
  // Returns how far it had to raise the shift. Unless that is 0, the tile is of no use.
  template <Side Which>
  KVATTN_DEVICE int decode(const Cache& cache, int& shift) {
    fetcher_.wait();
    const float factor = power_of_two(-shift);
    // With one more in the exponent, what is not finite turns negative.
    int32_t finite_peak = 0;
    Word peak = 0;
    with_any_format(cache.format, [&]<int Id>(Constant<Id>) KVATTN_LAMBDA {
      fetcher_.template for_each<Id>(
          place_, cache, [&](const Slot& slot, const RawPair& pair) KVATTN_LAMBDA {
            KVATTN_UNROLL
            for (const Raw& raw : pair) {
              const Word bits = Units<Id>::peak_bits(raw);
              finite_peak = greatest(finite_peak, static_cast<int32_t>(bits + kExponentStep));
              peak = greatest(peak, bits);
            }
            put<Which, Units<Id>>(slot, pair, factor);
          });
    });
    Notes& notes = *G::notes();
    int32_t* noted = Which == Side::keys ? &notes.key_peak : &notes.value_peak;
    const auto overflows = [&](int32_t raised) KVATTN_LAMBDA {
      return G::kInHalves && exponent_of(raised) - 1 - shift >= kOverflowExponent;
    };
    if (overflows(finite_peak)) atomic_max(noted, finite_peak);
    if (Which == Side::values && exponent_of(peak) == 128) notes.has_faulty_values = 1;
    barrier();
    const int32_t all = wave_uniform(*noted);
    const int grown = overflows(all) ? exponent_of(all) - 1 - shift - kFreshExponent : 0;
    shift += grown;
    return grown;
  }

  template <Side Which, class Decoder>
  static KVATTN_DEVICE void put(const Slot& slot, const RawPair& pair, float factor) {
    auto* to =
        (Which == Side::keys ? G::keys() : G::values()) + slot.key * G::kStride + slot.unit * kUnit;
    if constexpr (!G::kInHalves) {
      KVATTN_UNROLL
      for (int key = 0; key < 2; ++key)
        store(to + key * G::kStride,
              std::bit_cast<Words<kUnit>>(Decoder::to_floats(pair[key], slot.unit)));
    } else {
      const Halves offsets =
          Which == Side::keys ? load<Halves>(G::reference() + slot.unit * kUnit) : Halves{};
      const auto to_halves = [&](const Raw& raw) KVATTN_LAMBDA {
        // What was rounded before the reference came off would keep the error of its full size.
        if constexpr (Which == Side::keys && Decoder::kRoundsTwice) {
          if ((offsets[0] | offsets[1] | offsets[2] | offsets[3]) != 0)
            return narrowed(Decoder::to_floats(raw, slot.unit), factor, offsets);
        }
        return Decoder::to_halves(raw, slot.unit, factor, offsets);
      };
      const Halves even = to_halves(pair[0]);
      const Halves odd = to_halves(pair[1]);
      if constexpr (Which == Side::values && G::kTransposesValues) {
        to = G::values() + slot.unit * G::kValueStride + slot.key;
        KVATTN_UNROLL
        for (int i = 0; i < kUnit; ++i) {
          store(to + G::value_position(i) * G::kValueStride,
                i % 2 == 0 ? low_shorts(even[i / 2], odd[i / 2])
                           : high_shorts(even[i / 2], odd[i / 2]));
        }
      } else {
        store(to, even);
        store(to + G::kStride, odd);
      }
    }
  }

  const AttentionArguments& call_;
  const Place<G>& place_;
  const Span<G>& span_;
  CacheHead keys_, values_;
  int key_shift_, value_shift_;
  Fetcher<G> fetcher_;
};

}  // namespace
}  // namespace kvattn::simt
