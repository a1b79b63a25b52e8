// Decodes K and V into the tiles that the products read.
//
// Tiles of f16 hold values times 2^-shift, where the shift grows whenever a tile would overflow,
// and that tile is decoded again. K also has a reference key taken off; see reference.h.
#pragma once

#include "backends/simt/kernels/fetchers.h"
#include "backends/simt/kernels/queries.h"
#include "backends/simt/kernels/reference.h"

namespace kvattn::simt {
namespace {

inline constexpr Word kExponentStep = 0x00800000;

template <class G>
class Tiles {
  static constexpr bool kFlushes = G::kTiling.family == Family::mfma;

 public:
  KVATTN_DEVICE Tiles(const AttentionArguments& call, const Place<G>& place, const Item& item,
                      const Span<G>& span)
      : call_(call),
        place_(place),
        span_(span),
        keys_(call, Side::keys, item),
        values_(call, Side::values, item),
        key_shift_(G::kInHalves ? first_shift(call.k.format, kFlushes) : 0),
        value_shift_(G::kInHalves ? first_shift(call.v.format, kFlushes) : 0) {}

  // Needs a barrier before anything else.
  static KVATTN_DEVICE void clear() {
    if (G::thread() == 0) *G::notes() = {};
    Reference<G>::clear();
  }

  // What an entry of 1 in a tile stands for.
  [[nodiscard]] KVATTN_DEVICE float key_unit() const { return power_of_two(key_shift_); }
  [[nodiscard]] KVATTN_DEVICE float value_unit() const { return power_of_two(value_shift_); }

  // Where tiles, and the bytes that are requested for them, go from now on.
  KVATTN_DEVICE void set_stage(int stage) { stage_ = stage; }

  template <Side Which>
  KVATTN_DEVICE void request(int tile) {
    if (Which == Side::keys || !shares_rows())
      fetcher_.request(call_, place_, head_of(Which), span_, tile, buffer_of(Which));
  }

  // Each of these decodes what was requested, and ends with a barrier.
  //
  // If a tile of K shows that the reference key must move, it is decoded again, and the result is
  // true. Each row's new reference logit then goes to reference_logit(row).
  template <class Destination>
  KVATTN_DEVICE bool decode_keys(const Item& item, int tile, Destination reference_logit) {
    for (bool has_moved = false;; has_moved = true) {
      while (const int grown = decode<Side::keys>(call_.k, key_shift_)) {
        Reference<G>::scale(power_of_two(-grown));
        G::sync();
      }
      if constexpr (G::kInHalves) {
        if (has_moved || !Reference<G>::is_stale(G::keys(stage_), tile, key_unit()))
          return has_moved;
        Reference<G>::move(G::keys(stage_), tile);
        Queries<G>::set_offsets(call_, item, key_unit(), reference_logit);
      } else {
        return false;
      }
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
    return in_all_lanes(G::notes()->has_faulty_values != 0);
  }

  // 0 * NaN would reach rows that do not see a key. So this zeroes the values that are not finite,
  // and calls spoil(key) for each key that had one.
  template <class Spoil>
  KVATTN_DEVICE void quarantine_values(Spoil spoil) const {
    Notes& notes = *G::notes();
    KVATTN_ROLLED
    for (int i = G::fresh_thread(); i < G::kKeys * G::kSize; i += G::kThreads) {
      const int key = i % G::kKeys;
      auto& value = G::values(stage_)[G::kTransposesValues ? i / G::kKeys * G::kValueStride + key
                                                           : G::offset_in_tile(key, i / G::kKeys)];
      if constexpr (G::kInHalves) {
        if (is_finite(low_half(value))) continue;
      } else {
        if (is_finite(value)) continue;
      }
      value = 0;
      atomic_or(&notes.faulty_keys[key / 32], 1U << key % 32);
    }
    G::sync();
    KVATTN_ROLLED
    for (int key = 0; key < G::kKeys; ++key) {
      if ((notes.faulty_keys[key / 32] >> key % 32 & 1) != 0) spoil(key);
    }
    G::sync();
    if (G::thread() != 0) return;
    notes.has_faulty_values = 0;
    notes.faulty_keys = {};
  }

 private:
  [[nodiscard]] KVATTN_DEVICE const CacheHead& head_of(Side side) const {
    return side == Side::keys ? keys_ : values_;
  }
  [[nodiscard]] KVATTN_DEVICE int buffer_of(Side side) const {
    return G::kSpecialized ? 2 * static_cast<int>(side) + stage_ : 0;
  }
  // Whether V is decoded from the bytes that were fetched for K.
  [[nodiscard]] KVATTN_DEVICE bool shares_rows() const {
    return !G::kSpecialized && call_.values_in_keys != 0;
  }

  // Returns how far it had to raise the shift. Unless that is 0, the tile is of no use.
  template <Side Which>
  KVATTN_DEVICE int decode(const Cache& cache, int& shift) {
    if (Which == Side::keys || !shares_rows())
      fetcher_.wait(call_, place_, head_of(Which), buffer_of(Which));
    const float factor = power_of_two(-shift);
    // With one more in the exponent, what is not finite turns negative.
    int32_t finite_peak = 0;
    Word peak = 0;
    with_any_format(cache.format, [&]<int Id>(Constant<Id>) KVATTN_LAMBDA {
      fetcher_.template for_each<Id>(
          place_, cache, buffer_of(Which),
          [&](int key, int unit, const auto& raws, bool is_padding) KVATTN_LAMBDA {
            KVATTN_UNROLL
            for (const Raw& raw : raws) {
              const Word bits = is_padding ? 0 : Units<Id>::peak_bits(raw);
              finite_peak = greatest(finite_peak, static_cast<int32_t>(bits + kExponentStep));
              peak = greatest(peak, bits);
            }
            put<Which, Units<Id>>(key, unit, raws, is_padding ? 0 : factor);
          });
    });
    Notes& notes = *G::notes();
    int32_t* noted = Which == Side::keys ? &notes.key_peak : &notes.value_peak;
    const auto overflows = [&](int32_t raised) KVATTN_LAMBDA {
      return G::kInHalves && exponent_of(raised) - 1 - shift >= kOverflowExponent;
    };
    if (overflows(finite_peak)) atomic_max(noted, finite_peak);
    if (Which == Side::values && exponent_of(peak) == 128) notes.has_faulty_values = 1;
    G::sync();
    if (in_all_lanes(!overflows(*noted))) return 0;
    const int grown = exponent_of(wave_uniform(*noted)) - 1 - shift - kFreshExponent;
    shift += grown;
    return grown;
  }

  // A unit of `Keys` neighbouring keys.
  template <Side Which, class Decoder, size_t Keys>
  KVATTN_DEVICE void put(int key, int unit, const std::array<Raw, Keys>& raws, float factor) const {
    auto* to = (Which == Side::keys ? G::keys(stage_) : G::values(stage_)) +
               G::offset_in_tile(key, unit * kUnit);
    if constexpr (!G::kInHalves) {
      KVATTN_UNROLL
      for (int i = 0; i < int{Keys}; ++i)
        store(to + i * G::kStride, std::bit_cast<Words<kUnit>>(Decoder::to_floats(raws[i], unit)));
    } else {
      const Halves offsets =
          Which == Side::keys ? load<Halves>(G::reference() + unit * kUnit) : Halves{};
      const auto to_halves = [&](const Raw& raw) KVATTN_LAMBDA {
        // What was rounded before the reference came off would keep the error of its full size.
        if constexpr (Which == Side::keys && Decoder::kRoundsTwice) {
          if ((offsets[0] | offsets[1] | offsets[2] | offsets[3]) != 0)
            return narrowed(Decoder::to_floats(raw, unit), factor, offsets);
        }
        return Decoder::to_halves(raw, unit, factor, offsets);
      };
      if constexpr (Which == Side::values && G::kTransposesValues) {
        const Halves even = to_halves(raws[0]);
        const Halves odd = to_halves(raws[1]);
        to = G::values() + unit * G::kValueStride + key;
        KVATTN_UNROLL
        for (int i = 0; i < kUnit; ++i) {
          store(to + G::value_position(i) * G::kValueStride,
                i % 2 == 0 ? low_shorts(even[i / 2], odd[i / 2])
                           : high_shorts(even[i / 2], odd[i / 2]));
        }
      } else {
        KVATTN_UNROLL
        for (int i = 0; i < int{Keys}; ++i) store(to + i * G::kStride, to_halves(raws[i]));
      }
    }
  }

  const AttentionArguments& call_;
  const Place<G>& place_;
  const Span<G>& span_;
  CacheHead keys_, values_;
  int key_shift_, value_shift_, stage_ = 0;
  Fetcher<G> fetcher_;
};

}  // namespace
}  // namespace kvattn::simt
