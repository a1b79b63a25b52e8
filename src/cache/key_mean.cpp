#include "cache/key_mean.h"

namespace kvattn::cache {
namespace {

// The first few keys of a text are unlike the rest.
constexpr int64_t kLeastTokens = 32;
// Beyond this, a value is a fault that must not move the others.
constexpr float kGreatestValue = 65504;

// Rotary positions turn each channel at its own rate, and only one that hardly turns keeps its
// mean. So take what two halves of the text agree on: the smaller mean, or 0 if their signs differ.
float common_part(double early, double late) {
  if ((early < 0) != (late < 0)) return 0;
  return static_cast<float>(std::abs(early) < std::abs(late) ? early : late);
}

}  // namespace

void choose_key_mean(const Batch& batch, const View& keys, Scratch& scratch, const RowLaunch& how) {
  Layer& layer = batch.layer;
  layer.mean.clear();
  const int64_t channels = layer.heads * keys.size;
  std::vector<double> sums(2 * channels);
  int64_t counted = 0;  // in each half
  for (int64_t i = 0; i < batch.count; ++i) {
    const Range tokens = batch.tokens_of(i);
    if (tokens.size() < kLeastTokens) continue;
    const int64_t half = tokens.size() / 2;
    counted += half;
    scratch.inspect(
        keys, batch.batch_of(i), {tokens.end - 2 * half, tokens.end}, how,
        [&](const RowIndex& at, std::span<const float> row) {
          double* sum = &sums[(at.token < tokens.end - half ? 0 : channels) + at.head * keys.size];
          for (const float value : row) *sum++ += std::abs(value) <= kGreatestValue ? value : 0;
        });
  }
  if (counted == 0) return;

  std::vector<float> mean(channels);
  const auto share = 1 / static_cast<double>(counted);
  for (int64_t i = 0; i < channels; ++i)
    mean[i] = common_part(sums[i] * share, sums[channels + i] * share);
  const int64_t bytes = formats::f32.row_bytes(channels);
  layer.device_mean.reserve(bytes);
  scratch.backend.device().copy({.handle = mean.data()}, layer.device_mean.buffer(), bytes,
                                how.queue);
  layer.mean = std::move(mean);
}

}  // namespace kvattn::cache
