// A KV cache: its layers, and what is done to whole sequences.
#pragma once

#include <deque>

#include "cache/scratch.h"

namespace kvattn::cache {

inline constexpr int64_t kMaxSequences = 1 << 20;
inline constexpr int64_t kMaxLength = int64_t{1} << 40;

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
  Cache(const Backend& backend, const Host& host, const kva_cache_options& options);

  int64_t add_layer(const kva_cache_layer& description);
  void set_window(int64_t layer, int64_t window) { layer_at(layer).set_window(window); }
  void reserve(int64_t length);
  [[nodiscard]] kva_cache_info describe() const;
  [[nodiscard]] const History& history(int64_t layer, int64_t sequence);

  void truncate(int64_t sequence, int64_t length);
  void copy(int64_t from, int64_t to);
  void reorder(const IndexView& sources);
  // For each layer, the histories of so many sequences.
  void replace(std::vector<std::vector<History>> all, int64_t sequences) noexcept;

  // `rows` is the call's Q or K.
  [[nodiscard]] Batch batch(const kva_cache_batch& given, const View& rows);
  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] Scratch& scratch() { return scratch_; }

  [[nodiscard]] std::deque<Layer>& layers() { return layers_; }
  [[nodiscard]] Layer& layer_at(int64_t number);
  // One sequence, or all for KVA_ALL_SEQUENCES.
  [[nodiscard]] Range chosen(int64_t sequence) const;

 private:
  void check_sequence(const char* name, int64_t sequence) const;

  int64_t sequences_, capacity_;
  std::deque<Layer> layers_;
  Scratch scratch_;
};

}  // namespace kvattn::cache
