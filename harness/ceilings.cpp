#include "harness/ceilings.h"

#include <array>
#include <cstring>
#include <span>

namespace kvattn::harness {
namespace {

constexpr int kChains = 12;  // enough to hide the latency of two multiply-add units
constexpr int64_t kSteps = 4'000'000;

using Floats128 [[gnu::vector_size(16)]] = float;
using Floats256 [[gnu::vector_size(32)]] = float;
using Floats512 [[gnu::vector_size(64)]] = float;

// These are compiled once for each width, inside the functions below that name a target.
template <class Vector>
[[gnu::always_inline]] inline void multiply_add() {
  volatile float unknown = 0.5F;
  const Vector factor = Vector{} + unknown;
  std::array<Vector, kChains> chains;
  for (Vector& chain : chains) chain = Vector{} + unknown;
  for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  for (const Vector& chain : chains) {
    for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) unknown = chain[lane];
  }
}

template <class Vector>
[[gnu::always_inline]] inline void read_all(std::span<const uint64_t> words) {
  constexpr size_t kWords = sizeof(Vector) / sizeof(uint64_t);
  decltype(Vector{} < Vector{}) sum{};  // integers of the same width
  const uint64_t* end = words.data() + words.size() / kWords * kWords;
#pragma GCC unroll 8
  for (const uint64_t* at = words.data(); at != end; at += kWords) {
    decltype(sum) next;
    std::memcpy(&next, at, sizeof next);
    sum ^= next;
  }
  [[maybe_unused]] volatile int result = 0;
  for (size_t lane = 0; lane < 2 * kWords; ++lane) result = sum[lane];
}

struct Loops {
  int lanes;
  void (*multiply_add)();
  void (*read_all)(std::span<const uint64_t>);
};

#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_add_512() { multiply_add<Floats512>(); }
[[gnu::target("avx512f")]] void read_all_512(std::span<const uint64_t> words) {
  read_all<Floats512>(words);
}
[[gnu::target("avx2,fma")]] void multiply_add_256() { multiply_add<Floats256>(); }
[[gnu::target("avx2,fma")]] void read_all_256(std::span<const uint64_t> words) {
  read_all<Floats256>(words);
}
#endif

Loops loops_for([[maybe_unused]] std::string_view variant) {
#ifdef __x86_64__
  if (variant.starts_with("avx512")) return {16, multiply_add_512, read_all_512};
  if (variant == "avx2") return {8, multiply_add_256, read_all_256};
#endif
  return {4, [] { multiply_add<Floats128>(); },
          [](std::span<const uint64_t> words) { read_all<Floats128>(words); }};
}

}  // namespace

double f32_ceiling(std::string_view variant, int threads) {
  const Loops loops = loops_for(variant);
  const double seconds = seconds_of([&] {
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) loops.multiply_add();
  });
  return 2.0 * loops.lanes * kChains * kSteps * threads / seconds;
}

double ReadCeiling::measure(std::string_view variant, int threads) const {
  const Loops loops = loops_for(variant);
  const size_t share = words_.size() / threads;
  const double seconds = seconds_of([&] {
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) {
      loops.read_all(std::span(words_).subspan(thread * share, share));
    }
  });
  return static_cast<double>(share * threads * sizeof(uint64_t)) / seconds;
}

}  // namespace kvattn::harness
