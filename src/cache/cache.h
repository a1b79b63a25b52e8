// A KV cache: its layers, and what is done to whole sequences.
#pragma once

#include <deque>

#include "cache/layer.h"

namespace kvattn::cache {

// The sequences of one call, and where their tokens lie in its tensors.
struct Batch {
  int64_t layer_number;
  Layer& layer;
  IndexView sequences, starts;
  int64_t count;
  Range tokens;  // of all sequences

  [[nodiscard]] int64_t sequence(int64_t i) const { return sequences ? sequences[i] : i; }
  [[nodiscard]] History& history(int64_t i) const { return layer.histories[sequence(i)]; }
  [[nodiscard]] int64_t batch_of(int64_t i) const { return starts ? 0 : i; }
  [[nodiscard]] Range tokens_of(int64_t i) const {
    return starts ? Range{starts[i], starts[i + 1]} : tokens;
  }
};

// Its functions validate their arguments, and change nothing if they throw.
class Cache {
 public:
  Cache(const Backend& backend, const kva_cache_options& options);

  int64_t add_layer(const kva_cache_layer& description);
  void set_window(int64_t layer, int64_t window) { layer_at(layer).set_window(window); }
  void reserve(int64_t length);
  [[nodiscard]] kva_cache_info describe() const;
  [[nodiscard]] const History& history(int64_t layer, int64_t sequence);

  void truncate(int64_t sequence, int64_t length);
  void copy(int64_t from, int64_t to);
  void reorder(const IndexView& sources);

  // `rows` is the call's Q or K.
  [[nodiscard]] Batch batch(const kva_cache_batch& given, const View& rows);
  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] Scratch& scratch() { return scratch_; }

 private:
  Layer& layer_at(int64_t number);
  void check_sequence(const char* name, int64_t sequence) const;

  int64_t sequences_, capacity_;
  std::deque<Layer> layers_;
  Scratch scratch_;
};

}  // namespace kvattn::cache
