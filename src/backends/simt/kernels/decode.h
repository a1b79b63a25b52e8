// Flash attention for a few rows, where the limit is memory.
//
// Each wave takes 16 keys of every tile, and has a softmax of its own, so the main loop has no
// barrier. K and V take turns in a ring of staging buffers. One is requested again as soon as it
// has been read, so all the others are on their way meanwhile.
#pragma once

#include "backends/simt/kernels/direct_keys.h"
#include "backends/simt/kernels/direct_values.h"
#include "backends/simt/kernels/queries.h"
#include "backends/simt/kernels/results.h"

namespace kvattn::simt {
namespace {

template <int Index>
class Decode {
  using G = Geometry<Index>;

 public:
  using Arguments = AttentionArguments;

  static KVATTN_DEVICE void run(const Arguments& call) {
    static_assert(G::kKeys == G::kWaves * kBlock && G::kKeyWaves == G::kWaves);
    if (is_refused(call.refusal)) return;
    const Place<G> place;
    const Item item(call.items, group_index() % call.items.count);
    if (item.rows <= 0) return;
    describe_rows<G>(call, item);
    barrier();
    const Span<G> span(call);
    span.survey(call, item);
    barrier();

    const CacheHead keys(call.k, call.sequences, item);
    const CacheHead values(call.v, call.sequences, item);
    int tile = span.seen_tile_from(0);
    int requested = tile;  // the next to be
    KVATTN_ROLLED
    for (int buffer = 0; buffer < call.staging.buffers; buffer += 2) {
      Staging<G>::request(call, place, keys, span, requested, buffer);
      Staging<G>::request(call, place, values, span, requested, buffer + 1);
      requested = span.seen_tile_from(requested + 1);
    }
    Queries<G>().load(call, place, item);
    const float query_factor =
        max_over_lanes<G::kLanes>(magnitude(G::terms()[place.lane() % G::kRows].factor));

    Softmax<G> softmax(call, place);
    DirectValues<G> products(call.v, place);
    typename DirectValues<G>::Sums sums{};
    for (int buffer = 0; tile < span.tiles(); buffer = (buffer + 2) & (call.staging.buffers - 1)) {
      wait(call, place, call.k, buffer);
      auto scores = DirectKeys<G>(place, buffer).score(call.k, query_factor);
      Staging<G>::request(call, place, keys, span, requested, buffer);
      softmax.to_logits(scores, power_of_two(DirectKeys<G>::score_shift(call.k, query_factor)),
                        span.first_key(tile), Span<G>::is_open(tile));
      const auto keep = softmax.to_weights(scores);
      const auto weights = softmax.to_rows(scores);

      wait(call, place, call.v, buffer + 1);
      const float shrink = products.fit(
          buffer + 1, [&](int key) KVATTN_LAMBDA { softmax.spoil(span.first_key(tile) + key); });
      Softmax<G>::rescale(keep, shrink, sums);
      products.add(buffer + 1, weights, sums);
      Staging<G>::request(call, place, values, span, requested, buffer + 1);

      requested = span.seen_tile_from(requested + 1);
      tile = span.seen_tile_from(tile + 1);
    }
    Results<G>::write(call, place, item, softmax, sums, products.unit());
  }

 private:
  static KVATTN_DEVICE void wait(const Arguments& call, const Place<G>& place, const Cache& cache,
                                 int buffer) {
    if (call.staging.buffers == kMaxStagingBuffers) {
      G::Matrix::template wait_for_copies<kMaxStagingBuffers - 1>();
    } else {
      G::Matrix::template wait_for_copies<1>();
    }
    Staging<G>::align(call, place, cache, buffer);
  }
};

}  // namespace
}  // namespace kvattn::simt
