// One head's K and V for a tile of keys, in the forms that multipliers take. Each form is made when
// a panel first asks for it, and then serves the others.
#pragma once

#include "backends/cpu/masking.h"
#include "backends/cpu/plan.h"

namespace kvattn::cpu {

// A spare line keeps rows of a power-of-two size out of each other's cache sets.
constexpr int staged_stride(int64_t size) { return padded_size(size) + kCacheLine / sizeof(float); }

struct KeyOperand {
  const KeyPipeline& pipeline;
  Operand operand;
};

struct ValueOperand {
  const ValuePipeline& pipeline;
  Operand operand;
  KeySet zeroed;
};

class HeadTiles {
 public:
  HeadTiles(const Tiling& tiling, Prefetcher& prefetcher, Arena& arena);

  // Pads the lists of tokens, which must last until the next call. `rows` is how many will use the
  // tiles.
  void start(const std::byte** keys, const std::byte** values, int count, int64_t group,
             int64_t rows);

  KeyOperand keys();
  // After keys(), if they are integers.
  [[nodiscard]] const float* key_magnitudes() const { return keys_.magnitudes; }
  [[nodiscard]] float greatest_key() const { return greatest_key_; }
  Operand float_keys();  // for Tiling::float_keys

  // With `finite`, rows that are not finite become zeros.
  ValueOperand values(bool finite);

 private:
  Tile make_tile(const Pipeline& pipeline, const View& cache, Arena& arena) const;
  void unpack(const Pipeline& pipeline, const View& cache, const CacheRows& rows, const Tile& tile);
  [[nodiscard]] bool is_in_place(const Pipeline& pipeline, const View& cache) const;
  CacheRows stage(const View& cache, const CacheRows& rows);
  void zero_faulty_values();

  const Tiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  Prefetcher& prefetcher_;
  Tile keys_, float_keys_, values_;
  float* value_words_;
  bool shares_words_ = false;
  float* scratch_;
  float* staged_;  // rows of f32, of K or of V

  CacheRows key_rows_{}, value_rows_{};
  bool has_keys_ = false, has_float_keys_ = false, has_values_ = false, has_finite_values_ = false;
  const View* staged_cache_ = nullptr;
  KeySet zeroed_;
  float greatest_key_ = 0;
  std::array<const std::byte*, kTileKeys> staged_tokens_;
};

}  // namespace kvattn::cpu
