#include "backends/cpu/tile.h"

namespace kvattn::cpu {
namespace {

int64_t tile_words(const Pipeline& pipeline, const View& cache, int64_t keys) {
  if (pipeline.unpack == nullptr || !pipeline.has_words) return 0;
  return keys * padded_size(cache.size) / pipeline.word_values;
}

}  // namespace

HeadTiles::HeadTiles(const Tiling& tiling, Prefetcher& prefetcher, Arena& arena)
    : tiling_(tiling), problem_(tiling.problem), kernels_(tiling.kernels), prefetcher_(prefetcher) {
  const auto rows_of = [](const View& cache) {
    return CacheRows{.size = static_cast<int>(cache.size),
                     .bytes = static_cast<int>(cache.row_bytes()),
                     .token_stride = cache.token_stride};
  };
  key_rows_ = rows_of(problem_.k);
  value_rows_ = rows_of(problem_.v);
  const KeyPipeline& keys = *tiling.keys;
  const ValuePipeline& values = *tiling.values;
  keys_ = make_tile(keys, problem_.k, arena);
  float_keys_ = make_tile(*tiling.float_keys, problem_.k, arena);
  values_ = make_tile(values, problem_.v, arena);
  values_.strip_words = static_cast<int>(tiling.tile_keys) / values.word_values;

  // V's words follow K's, so that V has room from K's start on.
  keys_.words = arena.take<float>(tile_words(keys, problem_.k, tiling.tile_keys));
  value_words_ = arena.take<float>(tile_words(values, problem_.v, tiling.tile_keys));
  float_keys_.words = arena.take<float>(
      keys.noise == 0 ? 0 : tile_words(*tiling.float_keys, problem_.k, tiling.tile_keys));
  const int64_t widest = std::max(problem_.k.size, problem_.v.size);
  scratch_ = arena.take<float>(int64_t{kernels_.lanes} * padded_size(widest));
  const bool may_stage = keys.unpack == nullptr || values.unpack == nullptr;
  staged_ = arena.take<float>(may_stage ? tiling.tile_keys * staged_stride(widest) : 0);
}

// Without its words.
Tile HeadTiles::make_tile(const Pipeline& pipeline, const View& cache, Arena& arena) const {
  const int block = pipeline.levels.block_values;
  const int blocks = block == 0 ? 1 : static_cast<int>(cache.size / block);
  const auto per_block = [&] { return arena.take<float>(int64_t{blocks} * kTileKeys); };
  const bool has_minima = pipeline.levels.minimum_offset != 0;
  const bool has_shifts = has_minima && &pipeline == tiling_.values && pipeline.word_values == 4;
  return {.strip_words = padded_size(cache.size) / pipeline.word_values,
          .blocks = blocks,
          .scales = per_block(),
          .magnitudes = per_block(),
          .minima = has_minima ? per_block() : nullptr,
          .shifts = has_shifts ? per_block() : nullptr};
}

void HeadTiles::start(const std::byte** keys, const std::byte** values, int count, int64_t group,
                      int64_t rows) {
  const int padded = (count + kernels_.key_step - 1) & -kernels_.key_step;
  const auto aim = [&](CacheRows& own, const View& cache, const std::byte** tokens) {
    if (!is_interleaved(problem_, cache))
      std::fill(tokens + count, tokens + padded, tokens[count - 1]);
    own.tokens = tokens;
    own.count = padded;
    // Dividing is slow, and most groups have a head of their own.
    own.head_offset = problem_.q.heads == cache.heads * problem_.group_size
                          ? group * cache.head_stride
                          : problem_.head_offset(cache, group * problem_.group_size);
  };
  aim(key_rows_, problem_.k, keys);
  aim(value_rows_, problem_.v, values);
  // One panel is done with K before it needs V, so V can take K's place in the nearest cache.
  shares_words_ = rows <= kernels_.panel_rows && tiling_.keys->has_words;
  values_.words = shares_words_ ? keys_.words : value_words_;
  has_keys_ = has_float_keys_ = has_values_ = false;
  staged_cache_ = nullptr;
}

void HeadTiles::unpack(const Pipeline& pipeline, const View& cache, const CacheRows& rows,
                       const Tile& tile) {
  pipeline.unpack({kernels_.of(*cache.format), pipeline.levels, rows, tile, scratch_, prefetcher_});
}

bool HeadTiles::is_in_place(const Pipeline& pipeline, const View& cache) const {
  const FormatKernels& format = kernels_.of(*cache.format);
  return (&pipeline == &format.keys || &pipeline == &format.values) &&
         cache.size % kernels_.lanes == 0 && tiling_.is_decode;
}

CacheRows HeadTiles::stage(const View& cache, const CacheRows& rows) {
  const bool is_staged = std::exchange(staged_cache_, &cache) == &cache;
  for (int key = 0; !is_staged && key < rows.count; ++key) {
    float* row = staged_ + key * staged_stride(cache.size);
    prefetcher_.advance(rows.size / kernels_.lanes);
    kernels_.of(*cache.format).to_floats(rows.tokens[key] + rows.head_offset, rows.size, row);
    staged_tokens_[key] = reinterpret_cast<const std::byte*>(row);
  }
  return {staged_tokens_.data(), 0, rows.count,
          static_cast<int>(round_up(rows.size, kernels_.lanes))};
}

KeyOperand HeadTiles::keys() {
  const KeyPipeline& pipeline = *tiling_.keys;
  if (pipeline.unpack == nullptr) {
    if (is_in_place(pipeline, problem_.k)) return {pipeline, {nullptr, key_rows_}};
    has_values_ = has_values_ && staged_cache_ != &problem_.v;
    return {kernels_.of(formats::f32).keys, {nullptr, stage(problem_.k, key_rows_)}};
  }
  if (!std::exchange(has_keys_, true)) {
    has_values_ = has_values_ && !shares_words_;
    unpack(pipeline, problem_.k, key_rows_, keys_);
    if (pipeline.noise != 0)
      greatest_key_ = kernels_.greatest_visible(keys_.magnitudes, nullptr, {0, key_rows_.count});
  }
  return {pipeline, {&keys_, key_rows_}};
}

Operand HeadTiles::float_keys() {
  if (!std::exchange(has_float_keys_, true))
    unpack(*tiling_.float_keys, problem_.k, key_rows_, float_keys_);
  return {&float_keys_, key_rows_};
}

ValueOperand HeadTiles::values(bool finite) {
  const ValuePipeline& pipeline = *tiling_.values;
  const bool has_tile = pipeline.unpack != nullptr;
  if (!has_tile && !finite && is_in_place(pipeline, problem_.v))
    return {pipeline, {nullptr, value_rows_}};
  if (!std::exchange(has_values_, true)) {
    has_finite_values_ = false;
    zeroed_ = {};
    if (has_tile) {
      has_keys_ = has_keys_ && !shares_words_;
      unpack(pipeline, problem_.v, value_rows_, values_);
    }
  }
  const Operand operand{&values_, has_tile ? value_rows_ : stage(problem_.v, value_rows_)};
  if (finite && !std::exchange(has_finite_values_, true)) zero_faulty_values();
  return {has_tile ? pipeline : kernels_.of(formats::f32).values, operand, zeroed_};
}

void HeadTiles::zero_faulty_values() {
  const auto are_finite = [&](const float* values, int count) {
    return std::isfinite(kernels_.greatest_magnitude(values, count));
  };
  if (tiling_.values->unpack == nullptr) {
    const int padded = padded_size(problem_.v.size);
    for (int key = 0; key < value_rows_.count; ++key) {
      float* row = staged_ + key * staged_stride(problem_.v.size);
      if (are_finite(row, padded)) continue;
      zeroed_.insert(key);
      std::fill_n(row, padded, 0.0F);
    }
    return;
  }
  for (float* all : {values_.scales, values_.magnitudes, values_.minima, values_.shifts}) {
    for (int block = 0; all != nullptr && block < values_.blocks; ++block) {
      float* factors = all + block * kTileKeys;
      if (are_finite(factors, value_rows_.count)) continue;
      for (int key = 0; key < value_rows_.count; ++key) {
        if (std::isfinite(factors[key])) continue;
        zeroed_.insert(key);
        factors[key] = 0;
      }
    }
  }
}

}  // namespace kvattn::cpu
