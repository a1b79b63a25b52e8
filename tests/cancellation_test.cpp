// kva_launch.cancelled in calls other than attention, and where threads finish far apart.
#include <atomic>
#include <thread>

#include "support.h"

namespace kvattn::testing {
namespace {

// A launch whose callback is any function.
class Launch {
 public:
  explicit Launch(std::function<bool()> poll) : poll_(std::move(poll)) {}
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  [[nodiscard]] const kva_launch* get() const { return &launch_; }

 private:
  std::function<bool()> poll_;
  kva_launch launch_{.struct_size = sizeof(kva_launch),
                     .cancelled = [](void* self) -> int32_t {
                       return static_cast<Launch*>(self)->poll_() ? 1 : 0;
                     },
                     .cancelled_user = this};
};

// Cancels at the first poll, then at the second, and so on. Returns how many calls that ended.
int cancel_at_each_poll(const std::function<void(const kva_launch*)>& call) {
  for (int allowed = 0;; ++allowed) {
    int polls = 0;
    try {
      call(Launch([&] { return ++polls > allowed; }).get());
      EXPECT_EQ(polls, allowed);
      return allowed;
    } catch (const kva::Error& error) {
      EXPECT_EQ(error.status(), KVA_CANCELLED);
    }
  }
}

TEST(Cancellation, OperationsOnRowsPollAsTheyGo) {
  const kva::Context context;
  // One long row, which must not be one step.
  const Array row(KVA_FORMAT_F32, {.size = 1 << 18});
  const Array blocks(KVA_FORMAT_Q8_0, {.size = 1 << 18});
  const Array part(KVA_FORMAT_F32, {.tokens = 1 << 11, .size = 128});
  const Array weight(KVA_FORMAT_F32, {.tokens = 1 << 11});
  for (const Array* array : {&row, &part, &weight}) fill_with(array->tensor(), 1);
  const std::array tensors{part.tensor(), weight.tensor()};
  const kva_partials partials{sizeof partials, 1,  &tensors.front(),
                              &tensors.back(), {}, part.tensor()};
  const std::array<std::function<void(const kva_launch*)>, 4> calls{
      [&](auto* launch) { context.encode(row.tensor(), blocks.tensor(), launch); },
      [&](auto* launch) { context.decode(blocks.tensor(), row.tensor(), launch); },
      [&](auto* launch) { context.rotate(KVA_ROTATE_TURBO, row.tensor(), row.tensor(), launch); },
      [&](auto* launch) { context.merge(partials, launch); }};
  for (const auto& call : calls) EXPECT_GE(cancel_at_each_poll(call), 4);
}

TEST(Cancellation, AnAppendIsAllOrNothingAndItsCallbackMayReadTheCache) {
  const kva::Context context;
  const kva::Cache cache(context);
  cache.add_layer({sizeof(kva_cache_layer), 1, 128, 128, KVA_FORMAT_Q8_0, KVA_FORMAT_F16});
  const Array rows(KVA_FORMAT_F32, {.tokens = 1100, .size = 128});
  fill_with(rows.tensor(), 1);
  const auto append = [&](const kva_launch* launch) {
    cache.append(kva::in_layer(0), rows.tensor(), rows.tensor(), launch);
  };
  EXPECT_GE(cancel_at_each_poll([&](const kva_launch* launch) {
              EXPECT_EQ(cache.length(), 0);
              EXPECT_EQ(cache.info().used_bytes, 0);
              append(launch);
            }),
            7);
  append(Launch([&] {
           EXPECT_EQ(cache.length(), 1100);
           EXPECT_EQ(cache.info().layers, 1);
           EXPECT_EQ(kva_cache_truncate(cache.get(), 0, 0), KVA_INVALID_ARGUMENT);
           return false;
         }).get());
  EXPECT_EQ(cache.length(), 2200);
}

// Only one sequence has keys, and there are too many for those to be split. It is the other
// thread's first item, and the polling thread pauses so that the other takes it.
TEST(Cancellation, PollingGoesOnWhileOnlyAnotherThreadHasWork) {
  constexpr int kSequences = 40;
  std::atomic<int> polls = 0;
  const kva::Context context(
      {.struct_size = sizeof(kva_context_options),
       .threads = 2,
       .parallel_for =
           [](void* user, int32_t /*count*/, void (*task)(void*, int32_t), void* argument) {
             std::thread other([=] {
               while (*static_cast<std::atomic<int>*>(user) < 2) std::this_thread::yield();
               task(argument, 1);
             });
             task(argument, 0);
             other.join();
           },
       .parallel_for_user = &polls});
  const Array row(KVA_FORMAT_F32, {.size = 64});
  fill_with(row.tensor(), 1);
  const Array output(KVA_FORMAT_F32, {.batches = kSequences, .size = 64});
  kva_tensor q = row.tensor();
  q.batches = kSequences;
  q.batch_stride = q.token_stride = 0;
  kva_tensor k = q;
  k.tokens = int64_t{1} << 31;
  kva_attention attention = kva::attention(q, k, k, output.tensor());
  std::array<int64_t, kSequences> lengths{};
  lengths[kSequences / 2] = k.tokens;
  attention.key_lengths = kva::indices(lengths.data(), kSequences);
  ASSERT_EQ(context.plan(attention).work_items, kSequences);
  const Launch launch([&] {
    if (++polls == 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return polls > 2 * kSequences + 8;  // an empty item polls twice
  });
  EXPECT_EQ(kva_attend(context.get(), &attention, launch.get()), KVA_CANCELLED);
}

}  // namespace
}  // namespace kvattn::testing
