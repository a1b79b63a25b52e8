// Where operands lie: far apart, at the edge of memory, backwards, and in pages.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <list>
#include <numeric>
#include <random>

#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Layout, kCpu | kGpus);

// A software driver's addresses are the process's own, so one imported byte leads to all the rest,
// if another context imports it: then this one cannot know the buffer's size.
// The emulator imports any range, even of pages that are not open.
bool follows_imports(const kva_target_info& target) {
  if (target.backend_name == std::string_view("metal-emulated")) return true;
  return target.backend == KVA_BACKEND_VULKAN &&
         kva::devices(target.backend).at(target.device).is_software != 0;
}

// For operands that must stay where they are.
#define KVATTN_NEEDS_HOST_MEMORY()                                             \
  if (context().info().reads_host_memory == 0 && !follows_imports(GetParam())) \
  GTEST_SKIP() << "the device cannot read host memory"

const int64_t kPage = sysconf(_SC_PAGESIZE);

// Address space in which every page faults until it is opened.
class Reservation {
 public:
  explicit Reservation(int64_t bytes)
      : bytes_(bytes + 3 * kPage),
        base_(
            mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (base_ == MAP_FAILED) throw std::bad_alloc();
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { munmap(base_, bytes_); }

  [[nodiscard]] std::byte* start() const { return static_cast<std::byte*>(base_) + kPage; }

  static void open(std::byte* at, int64_t bytes) {
    const auto slack = static_cast<int64_t>(reinterpret_cast<uintptr_t>(at) % kPage);
    ASSERT_EQ(mprotect(at - slack, bytes + slack, PROT_READ | PROT_WRITE), 0);
  }

 private:
  size_t bytes_;
  void* base_;
};

// Copies rows, opening just the pages that they land on.
void copy_rows(const kva_tensor& from, const kva_tensor& to) {
  const int64_t bytes = kva::row_bytes(from.format, from.size);
  for (int64_t row = 0; row < from.batches * from.heads * from.tokens; ++row) {
    const Index at{row / from.tokens / from.heads, row / from.tokens % from.heads,
                   row % from.tokens};
    Reservation::open(row_of(to, at), bytes);
    std::memcpy(row_of(to, at), row_of(from, at), bytes);
  }
}

std::array<kva_tensor*, 5> tensors_of(kva_attention& attention) {
  return {&attention.q, &attention.k, &attention.v, &attention.mask, &attention.output};
}

// The moved operands must give the bits that the originals gave.
void expect_same_output(const kva::Context& context, const Operands& original,
                        const kva_attention& moved) {
  const kva_context_info info = context.info();
  std::optional<kva::Context> other;
  if (info.backend == KVA_BACKEND_VULKAN)
    other.emplace(options_for({.backend = info.backend, .device = chosen_device().value_or(0)}, 1));
  for (kva_attention attention : {original.attention, moved}) {
    std::list<kva::Buffer> imports;
    for (kva_tensor* tensor : tensors_of(attention)) {
      if (tensor->format == 0 || info.reads_host_memory != 0) continue;
      const int64_t whole =
          offset_of(*tensor, {tensor->batches - 1, tensor->heads - 1, tensor->tokens - 1}) +
          kva::row_bytes(tensor->format, tensor->size);
      tensor->data =
          imports.emplace_back(other ? *other : context, row_of(*tensor, {}), other ? 1 : whole)
              .at();
    }
    context.attend(attention);
    context.synchronize();
  }
  EXPECT_TRUE(same_bits(values_of(moved.output), values_of(original.output.tensor())))
      << context.plan(moved).kernel;
}

TEST_P(Layout, StridesMayPassFourGibibytes) {
  KVATTN_NEEDS_HOST_MEMORY();
  for (const auto stride :
       {&kva_tensor::batch_stride, &kva_tensor::head_stride, &kva_tensor::token_stride}) {
    for (const Case& spec : on_every_path({.batches = 2,
                            .kv_heads = 2,
                            .keys = 35,
                            .key_size = 32,
                            .value_size = 32,
                            .mask = Mask::causal,
                            .mask_heads = 2})) {
      const Operands operands(spec);
      kva_attention moved = operands.attention;
      std::list<Reservation> memory;
      for (kva_tensor* tensor : tensors_of(moved)) {
        const kva_tensor original = *tensor;
        tensor->*stride = (int64_t{1} << 32) + (1 << 20);
        tensor->data.handle = memory.emplace_back(36 * (tensor->*stride)).start();
        copy_rows(original, *tensor);
      }
      expect_same_output(context(), operands, moved);
    }
  }
}

TEST_P(Layout, NothingIsTouchedBeyondAnOperand) {
  KVATTN_NEEDS_HOST_MEMORY();
  for (const kva_format format : kva::formats()) {
    const int64_t block = kva::describe(format).block_values;
    // On a GPU, rows start at even addresses.
    const int64_t uneven =
        format == KVA_FORMAT_F8_E4M3 && GetParam().backend != KVA_BACKEND_CPU ? 34 : 33;
    for (const int64_t size :
         block == 1 ? std::vector<int64_t>{uneven, 48} : std::vector{block, 3 * block}) {
      for (const int queries : {1, 3, 19}) {
        if (!takes_next_case()) continue;
        for (const bool at_end : {true, false}) {
          const Operands operands({.heads = 3,
                                   .queries = queries,
                                   .keys = 133,
                                   .key_size = size,
                                   .value_size = size,
                                   .k_format = format,
                                   .v_format = format,
                                   .q_format = KVA_FORMAT_F16,
                                   .mask = Mask::causal});
          kva_attention moved = operands.attention;
          std::list<Reservation> memory;
          for (kva_tensor* tensor : tensors_of(moved)) {
            const kva_tensor original = *tensor;
            const int64_t bytes = tensor->batch_stride;
            tensor->data = {.handle = memory.emplace_back(bytes).start(),
                            .offset = at_end ? kPage - bytes % kPage : 0};
            copy_rows(original, *tensor);
          }
          expect_same_output(context(), operands, moved);
        }
      }
    }
  }
}

// No clock is needed to see that time follows the visible keys: the others fault if read.
TEST_P(Layout, KeysFarOutsideAWindowAreNeverRead) {
  KVATTN_NEEDS_HOST_MEMORY();
  constexpr int64_t kKeys = 65536;
  constexpr int64_t kReadable = 256;
  for (const Case& spec :
       on_every_path({.keys = kReadable, .window = KVA_WINDOW_SLIDING, .window_left = 127})) {
    const Operands operands(spec);
    kva_attention moved = operands.attention;
    std::list<Reservation> memory;
    for (kva_tensor* cache : {&moved.k, &moved.v}) {
      const kva_tensor original = *cache;
      cache->tokens = kKeys;
      cache->data.handle = memory.emplace_back(kKeys * cache->token_stride).start();
      copy_rows(original, token_range(*cache, kKeys - kReadable, kReadable));
    }
    expect_same_output(context(), operands, moved);

    const Array mask(KVA_FORMAT_F16, {.tokens = spec.queries, .size = kKeys});
    fill(mask.tensor(), [&](const Index& at) {
      const int64_t behind = kKeys - spec.queries + at.token - at.i;
      return behind >= 0 && behind <= 127 ? 0 : -INFINITY;
    });
    moved.mask = mask.tensor();
    moved.window = KVA_WINDOW_ALL;
    moved.window_left = 0;
    expect_same_output(context(), operands, moved);
  }
}

TEST_P(Layout, StridesMayBeNegativeOrZero) {
  for (const Case& spec : on_every_path(
           {.batches = 2, .kv_heads = 2, .keys = 200, .key_size = 32, .value_size = 32})) {
    Operands operands(spec);
    for (kva_tensor* tensor : {&operands.attention.q, &operands.attention.k}) {
      tensor->data.offset = (tensor->tokens - 1) * tensor->token_stride;
      tensor->token_stride = -tensor->token_stride;
    }
    operands.attention.v.batch_stride = 0;
    expect_within_bound(operands.attention);
  }
}

TEST_P(Layout, KAndVMayHaveDifferentHeadCounts) {
  for (const Case& spec :
       on_every_path({.heads = 12, .kv_heads = 3, .keys = 200, .key_size = 32, .value_size = 32})) {
    Operands operands(spec);
    operands.attention.v.heads = 2;
    expect_within_bound(operands.attention);
  }
}

TEST_P(Layout, EachSequenceReadsItsOwnCache) {
  for (const Case& spec :
       on_every_path({.batches = 2, .keys = 8192, .key_size = 32, .value_size = 32})) {
    const Operands operands(spec, Operands::Contents::zero_cache);
    fill(operands.v.tensor(), [](const Index& at) { return at.batch == 0 ? 1.0F : -1.0F; });
    const std::vector<float> output = solve(context(), operands.attention).output;
    EXPECT_THAT(std::vector(output.begin(), output.begin() + std::ssize(output) / 2),
                Each(FloatNear(1, 1e-3)));
    EXPECT_THAT(std::vector(output.begin() + std::ssize(output) / 2, output.end()),
                Each(FloatNear(-1, 1e-3)));
  }
}

TEST_P(Layout, ABatchOf65536) {
  const Operands operands({.batches = 65536,
                           .heads = 1,
                           .keys = 2,
                           .key_size = 32,
                           .value_size = 32,
                           .k_format = KVA_FORMAT_Q8_0});
  expect_within_bound(operands.attention);
}

TEST_P(Layout, APagedCacheGivesTheBitsOfAPlainOne) {
  for (const int64_t page_tokens : {16, 100, 160}) {
    for (const Case& spec : on_every_path({.batches = 2,
                            .kv_heads = 2,
                            .keys = 800,
                            .key_size = 32,
                            .value_size = 32,
                            .window = KVA_WINDOW_CAUSAL})) {
      Operands operands(spec);
      const std::array<int32_t, 2> lengths{783, 33};
      operands.attention.key_lengths = kva::indices(lengths.data(), 2);
      const int64_t pages = spec.keys / page_tokens;
      std::vector<int32_t> table(2 * pages);
      std::iota(table.begin(), table.end(), 0);
      std::ranges::shuffle(table, std::mt19937(1));

      kva_attention paged = operands.attention;
      std::list<Array> pools;
      for (kva_tensor* cache : {&paged.k, &paged.v}) {
        const kva_tensor pool =
            pools.emplace_back(cache->format, kva::Shape{2 * pages, 2, page_tokens, 32}).tensor();
        for (int64_t i = 0; i < 2 * pages; ++i) {
          std::memcpy(row_of(pool, {.batch = table[i]}), row_of(*cache, {.token = i * page_tokens}),
                      pool.batch_stride);
        }
        *cache = pool;
      }
      table.back() = -1;  // beyond the second sequence's length, so never looked at
      paged.block_table = kva::indices(table.data(), 2 * pages);
      EXPECT_TRUE(same_bits(solve(context(), paged), solve(context(), operands.attention)))
          << describe(spec);
    }
  }
}

}  // namespace
}  // namespace kvattn::testing
