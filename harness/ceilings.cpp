#include "harness/ceilings.h"

#include <array>
#include <cstring>
#include <latch>
#include <span>
#include <thread>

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
  void (*dot_add)() = nullptr;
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

// In assembly, so that the compiler neither needs to know the instructions nor can drop them.
// Registers 0 to 11 are the chains; what they hold does not matter.
#define KVATTN_DOT_LOOP(step)                                                                  \
  for (int64_t i = 0; i < kSteps; ++i) {                                                       \
    asm volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" step "\n.endr" ::                        \
                     : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                       "xmm9", "xmm10", "xmm11", "xmm12");                                     \
  }                                                                                            \
  asm volatile("vzeroupper")

void dot_add_512_vnni() { KVATTN_DOT_LOOP("vpdpwssd %%zmm14, %%zmm15, %%zmm\\n"); }
void dot_add_256_vnni() { KVATTN_DOT_LOOP("%{vex%} vpdpwssd %%ymm14, %%ymm15, %%ymm\\n"); }
void dot_add_512() {
  KVATTN_DOT_LOOP("vpmaddwd %%zmm14, %%zmm15, %%zmm12; vpaddd %%zmm12, %%zmm\\n, %%zmm\\n");
}
void dot_add_256() {
  KVATTN_DOT_LOOP("vpmaddwd %%ymm14, %%ymm15, %%ymm12; vpaddd %%ymm12, %%ymm\\n, %%ymm\\n");
}
#endif

Loops loops_for([[maybe_unused]] std::string_view variant) {
#ifdef __x86_64__
  if (variant == "avx512") return {16, multiply_add_512, read_all_512, dot_add_512_vnni};
  if (variant == "avx512bw") return {16, multiply_add_512, read_all_512, dot_add_512};
  if (variant == "avxvnni") return {8, multiply_add_256, read_all_256, dot_add_256_vnni};
  if (variant == "avx2") return {8, multiply_add_256, read_all_256, dot_add_256};
#endif
  return {4, [] { multiply_add<Floats128>(); },
          [](std::span<const uint64_t> words) { read_all<Floats128>(words); }};
}

// The time for work(0) to work(threads - 1), side by side.
template <class Work>
double seconds_on_threads(int threads, Work work) {
#ifdef _OPENMP
  return seconds_of([&] {
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) work(thread);
  });
#else
  // Their creation stays out of the time, and none of their work does.
  std::latch ready(threads - 1);
  std::latch go(1);
  std::vector<std::thread> others;
  for (int thread = 1; thread < threads; ++thread) {
    others.emplace_back([&, thread] {
      ready.count_down();
      go.wait();
      work(thread);
    });
  }
  ready.wait();
  return seconds_of([&] {
    go.count_down();
    work(0);
    for (std::thread& other : others) other.join();
  });
#endif
}

double operations_per_second(void (*loop)(), int products_per_instruction, int threads) {
  const double seconds = seconds_on_threads(threads, [&](int /*thread*/) { loop(); });
  return 2.0 * products_per_instruction * kChains * kSteps * threads / seconds;
}

}  // namespace

double f32_ceiling(std::string_view variant, int threads) {
  const Loops loops = loops_for(variant);
  return operations_per_second(loops.multiply_add, loops.lanes, threads);
}

double int16_ceiling(std::string_view variant, int threads) {
  const Loops loops = loops_for(variant);
  return loops.dot_add == nullptr ? 0
                                  : operations_per_second(loops.dot_add, 2 * loops.lanes, threads);
}

double ReadCeiling::measure(std::string_view variant, int threads) const {
  const Loops loops = loops_for(variant);
  const size_t share = words_.size() / threads;
  const double seconds = seconds_on_threads(threads, [&](int thread) {
    loops.read_all(std::span(words_).subspan(thread * share, share));
  });
  return static_cast<double>(share * threads * sizeof(uint64_t)) / seconds;
}

double copy_ceiling(const kva::Context& context) {
  constexpr int64_t kHalf = int64_t{512} << 20;
  const kva::Buffer memory(context, 2 * kHalf);
  const auto copy = [&] { context.copy(memory.at(), memory.at(kHalf), kHalf); };
  copy();
  return 2 * kHalf / seconds_of(copy);
}

}  // namespace kvattn::harness
