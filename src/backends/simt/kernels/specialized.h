// Prefill in two teams of waves, for a matrix unit that reads its tiles from shared memory itself.
// The producers decode a tile of K and V into one stage while the consumers attend over the other,
// so a format costs no time unless decoding takes longer than attending. The teams meet at one
// barrier for each tile.
#pragma once

#include "backends/simt/kernels/results.h"
#include "backends/simt/kernels/tiles.h"

namespace kvattn::simt {
namespace {

template <int Index>
class Specialized {
  using G = Geometry<Index>;
  using Matrix = typename G::Matrix;

 public:
  using Arguments = AttentionArguments;

  static KVATTN_DEVICE void run(const Arguments& call) {
    static_assert(G::kKeys == Matrix::kKeys && G::kRowBlocks == 1 && G::kKeyWaves == 1);
    if (is_refused(call.refusal)) return;
    const Item item(call.items, group_index() % call.items.count);
    if (item.rows <= 0) return;
    const bool is_producer = in_all_lanes(thread_index() >= G::kThreads);
    if (is_producer) {
      Tiles<G>::clear();
    } else {
      describe_rows<G>(call, item);
    }
    barrier();
    if (is_producer) {
      Matrix::template set_registers<kProducerRegisters>();
      produce(call, item);
    } else {
      Matrix::template set_registers<256 - kProducerRegisters>();
      consume(call, item);
    }
  }

 private:
  static constexpr int kProducerRegisters = 80;
  static constexpr int kNoTile = -1, kEnd = -2;

  // What a stage holds.
  struct alignas(16) Handoff {
    int first_key;  // or one of those two
    int is_open;
    float key_unit, value_unit;
    float shrink;  // of the sums so far
    uint64_t faulty_keys;
  };
  static_assert(32 + 2 * sizeof(Handoff) <= G::kLayout.staged_at - G::kLayout.notes &&
                sizeof(Notes) <= 32);
  static KVATTN_DEVICE Handoff& handoff(int stage) {
    return G::template at<Handoff, G::kLayout.notes + 32>()[stage];
  }

  static KVATTN_DEVICE void meet() { Matrix::group_barrier(2 * G::kThreads); }

  static KVATTN_DEVICE void produce(const Arguments& call, const Item& item) {
    const Place<G> place;
    const Span<G> span(call);
    span.survey(call, item);
    G::sync();
    Tiles<G> tiles(call, place, item, span);
    int tile = span.seen_tile_from(0);
    tiles.request_keys(tile);
    tiles.request_values(tile);
    meet();  // Q has left the stages

    int stage = 0;
    const auto hand_over = [&](const Handoff& contents) KVATTN_LAMBDA {
      if (G::thread() == 0) handoff(stage) = contents;
      meet();
      stage ^= 1;
      tiles.set_stage(stage);
    };
    while (tile < span.tiles()) {
      const int next = span.seen_tile_from(tile + 1);
      // After an empty stage, the consumers are done with the rows' old terms.
      tiles.decode_keys(item, tile, [&]() KVATTN_LAMBDA { hand_over({kNoTile}); });
      tiles.request_keys(next);
      const float shrink = tiles.decode_values();
      uint64_t faulty_keys = 0;
      if (tiles.has_faulty_values())
        tiles.quarantine_values([&](int key) KVATTN_LAMBDA { faulty_keys |= uint64_t{1} << key; });
      Matrix::publish_tile();
      tiles.request_values(next);
      hand_over({span.first_key(tile), Span<G>::is_open(tile) ? 1 : 0, tiles.key_unit(), 0, shrink,
                 faulty_keys});
      tile = next;
    }
    hand_over({.first_key = kEnd, .value_unit = tiles.value_unit()});
  }

  static KVATTN_DEVICE void consume(const Arguments& call, const Item& item) {
    const Place<G> place;
    Queries<G> queries;
    queries.load(call, place, item);
    meet();

    const bool has_rows = (place.first_row & -Matrix::kRowsTogether) < item.rows;
    Softmax<G> softmax(call, place);
    typename G::template Sums<G::kDimBlocks> sums{};
    int stage = 0;
    for (;; stage ^= 1) {
      meet();
      const Handoff& contents = handoff(stage);
      const int first_key = wave_uniform(contents.first_key);
      if (first_key == kEnd) break;
      if (first_key == kNoTile || !has_rows) continue;
      typename Softmax<G>::Scores scores;
      Matrix::score(queries.held()[0], G::keys(stage), scores[0]);
      softmax.to_logits(scores, contents.key_unit, first_key, in_all_lanes(contents.is_open != 0));
      Softmax<G>::rescale(softmax.to_weights(scores), contents.shrink, sums);
      Matrix::add_values(softmax.to_rows(scores)[0], G::values(stage), sums[0]);
      KVATTN_ROLLED
      for (int key = 0; key < G::kKeys && contents.faulty_keys >> key != 0; ++key) {
        if ((contents.faulty_keys >> key & 1) != 0) softmax.spoil(first_key + key);
      }
    }
    Results<G>::write(call, place, item, softmax, sums, handoff(stage).value_unit);
  }
};

}  // namespace
}  // namespace kvattn::simt
