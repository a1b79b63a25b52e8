// Saving, loading and reading back.
#include "cache_subject.h"
#include "support.h"

namespace kvattn::testing::caches {
namespace {

KVATTN_TEST_SUITE(Saved, kCpu | kGpus);

kva::Cache load(const kva::Context& context, const Bytes& bytes) {
  return {context, kva::buffer_stream(bytes.data(), std::ssize(bytes)), nullptr};
}

// Forks, padding, a page that is sealed in part, a prompt that is not sealed yet, and nothing.
void fill_variously(Subject& subject) {
  subject.append(one(360));
  const Array mask(KVA_FORMAT_F32, {.tokens = 2, .size = 360});
  fill(mask.tensor(), [](const Index& at) { return at.i < 9 ? -INFINITY : 0; });
  subject.answer(one(2), {.mask = mask.tensor()});
  subject.reorder({0, 0, -1, -1});
  subject.truncate(1, 150);
  subject.append(Selection::even({1}, 2));
  subject.append(Selection::even({2}, 230));
}

TEST_P(Saved, ACacheGoesToAnotherBackendAndBackUnchanged) {
  kva_cache_layer layer = layer_of(KVA_FORMAT_KV3, 48);
  layer.value_format = KVA_FORMAT_KV5;
  Subject subject(context(), layer);
  fill_variously(subject);
  const Bytes bytes = saved(subject.cache);
  Subject other(reference(), layer);
  other.cache = load(reference(), bytes);
  EXPECT_EQ(saved(other.cache), bytes);
  for (int64_t i = 0; i < 3; ++i) {
    EXPECT_TRUE(same_bits(other.held(i).keys, subject.held(i).keys));
    EXPECT_TRUE(same_bits(other.held(i).values, subject.held(i).values));
  }
  const int64_t used = subject.cache.info().used_bytes;
  subject.cache = load(context(), bytes);
  // Pages stay shared, but for the one of which two sequences hold different parts.
  EXPECT_EQ(subject.cache.info().used_bytes, used + 128 * subject.cache.info().token_bytes);
  EXPECT_LE(subject.errors(Selection::even({0, 1, 2}, 1)).mean, 0.1);
}

TEST_P(Saved, ALatentLayerIsSavedOnceAndIsTheSameOnAnotherBackend) {
  Subject subject(context(), latent_of(KVA_FORMAT_KV5, 48, 32));
  fill_variously(subject);
  const Bytes bytes = saved(subject.cache);
  Subject other(reference(), subject.layer);
  other.cache = load(reference(), bytes);
  EXPECT_EQ(saved(other.cache), bytes);
  EXPECT_TRUE(same_bits(other.held(1).values, subject.held(1).values));
  // 256 sealed rows, and 4 first and 104 open ones in f16. The records' own numbers are few.
  EXPECT_NEAR(subject.cache.saved_bytes(0), kHeads * (256 * 32 + 108 * 96) + 200, 200);
  subject.cache = load(context(), bytes);
  EXPECT_LE(subject.errors(Selection::even({0, 1, 2}, 1)).mean, 0.01);

  kva_cache_layer apart = subject.cache.layer(0);
  apart.flags = KVA_CACHE_NO_KEY_MEAN;
  const kva_stream stream = kva::buffer_stream(bytes.data(), std::ssize(bytes));
  expect_refusal([&] { Subject(context(), apart).cache.restore(KVA_ALL_SEQUENCES, stream); },
                 "layer 0 has flags 6, but this cache's has 2");
}

TEST(Saving, ALoadedCacheContinuesWithTheSameBits) {
  const kva::Context context;
  for (const kva_format format : kva::cache_formats()) {
    const auto answer = [&](bool is_interrupted) {
      Subject subject(context, layer_of(format, 24, 0, format % 2 * 200));
      fill_variously(subject);
      std::vector<float> all;
      for (int step = 0; step < 4; ++step) {
        if (is_interrupted) subject.cache = load(context, saved(subject.cache));
        subject.append(Selection::even({0, 1, 2, 3}, 90));
        std::ranges::copy(subject.answer(Selection::even({0, 1, 2, 3}, 90)),
                          std::back_inserter(all));
      }
      return all;
    };
    EXPECT_TRUE(same_bits(answer(true), answer(false))) << kva::describe(format).name;
  }
}

TEST(Saving, ARingThatHasLostAllItsFirstTokensLoads) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV4));
  subject.append(one(360));
  const Array mask(KVA_FORMAT_F32, {.size = 360});
  fill(mask.tensor(), [](const Index& at) { return at.i < 126 ? -INFINITY : 0; });
  subject.answer(one(1), {.mask = mask.tensor()});
  subject.cache.set_window(0, 1);
  subject.append(one(1));
  subject.truncate(0, 128);
  const Bytes bytes = saved(subject.cache);
  EXPECT_EQ(saved(load(context, bytes)), bytes);
}

TEST(Saving, OneSequenceTakesThePlaceOfAnother) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV4), 1, 400);
  fill_variously(subject);
  const Bytes bytes = saved(subject.cache, 1);
  EXPECT_EQ(load(context, bytes).info().sequences, 1);
  const kva_stream stream = kva::buffer_stream(bytes.data(), std::ssize(bytes));
  subject.cache.restore(2, stream);
  EXPECT_EQ(saved(subject.cache, 2), bytes);
  EXPECT_EQ(subject.cache.length(0, 0), 360);

  const Bytes all = saved(subject.cache);
  expect_refusal([&] { subject.cache.restore(0, kva::buffer_stream(all.data(), std::ssize(all))); },
                 "has 4 sequences");
  const Subject narrow(context, layer_of(KVA_FORMAT_KV3));
  expect_refusal([&] { narrow.cache.restore(0, stream); },
                 "layer 0 has key_format kv4, but this cache's has kv3");
  const Subject small(context, layer_of(KVA_FORMAT_KV4), 1, 100);
  expect_refusal([&] { small.cache.restore(0, stream); }, "has 152 tokens", KVA_CACHE_FULL);
  expect_refusal([&] { kva::Cache(context).restore(0, stream); }, "it has 1 layers");
}

TEST(Saving, TokensThatWereDroppedOrAreAnotherSequencesAreNotInTheFile) {
  const kva::Context context;
  const auto saved_after = [&](float secret) {
    Subject subject(context, layer_of(KVA_FORMAT_KV4), 2);
    const Generator later = [=](const Index& at) {
      return at.token >= 200 || at.batch == 1 ? secret : 0;
    };
    subject.query_bias = later;
    subject.append(Selection::even({0, 1}, 250), later, later);
    subject.answer(Selection::even({0, 1}, 250));
    subject.cache.seal();
    subject.truncate(0, 200);
    return saved(subject.cache, 0);
  };
  EXPECT_EQ(saved_after(50), saved_after(0));
}

// Moves a few bytes at a time, as a socket may.
struct Pipe {
  [[nodiscard]] kva_stream stream() {
    return {.struct_size = sizeof(kva_stream),
            .read =
                [](void* user, void* data, int64_t count) {
                  Pipe& pipe = *static_cast<Pipe*>(user);
                  count = std::min({count, int64_t{777}, std::ssize(pipe.bytes) - pipe.position});
                  std::copy_n(pipe.bytes.data() + pipe.position, count, static_cast<char*>(data));
                  pipe.position += count;
                  return count;
                },
            .write = [](void* user, const void* data, int64_t count) -> int64_t {
              Pipe& pipe = *static_cast<Pipe*>(user);
              if (std::ssize(pipe.bytes) > pipe.room) return -1;
              count = std::min<int64_t>(count, 500);
              std::copy_n(static_cast<const char*>(data), count, std::back_inserter(pipe.bytes));
              return count;
            },
            .user = this};
  }

  Bytes bytes;
  int64_t position = 0, room = INT64_MAX;
};

TEST(Saving, StreamsMayBeSlowFailOrGoOn) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_Q4_0));
  fill_variously(subject);
  Pipe pipe;
  subject.cache.save(KVA_ALL_SEQUENCES, pipe.stream());
  EXPECT_EQ(pipe.bytes, saved(subject.cache));
  subject.cache.save(2, pipe.stream());
  EXPECT_EQ(kva::Cache(context, pipe.stream(), nullptr).info().sequences, 4);
  EXPECT_EQ(kva::Cache(context, pipe.stream(), nullptr).length(), 230);

  Pipe full{.room = 1000};
  expect_refusal([&] { subject.cache.save(0, full.stream()); }, "write has failed", KVA_CANCELLED);
  expect_refusal([&] { kva::Cache(context, full.stream(), nullptr); },
                 "is cut short: it ends after");
  Bytes small(100, 'x');
  expect_refusal([&] { subject.cache.save(0, kva::buffer_stream(small.data(), 100)); },
                 "has room for 100 bytes");
  EXPECT_THAT(small, Each('x'));
  expect_refusal([&] { subject.cache.save(0, kva::make<kva_stream>()); }, "neither data nor write");
}

TEST(Saving, AnyChangedByteOrCutIsRefusedAndChangesNothing) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV2, 16));
  fill_variously(subject);
  const Bytes bytes = saved(subject.cache);
  const auto restore = [&](const Bytes& given, int64_t count) {
    subject.cache.restore(KVA_ALL_SEQUENCES, kva::buffer_stream(given.data(), count));
  };
  for (int64_t at = 0; at < std::ssize(bytes); at += at < 300 ? 1 : 397) {
    Bytes damaged = bytes;
    damaged[at] ^= 1 << at % 7;
    expect_refusal([&] { restore(damaged, std::ssize(damaged)); },
                   at < 8 ? "not a saved kvattn cache" : "is damaged");
    expect_refusal([&] { restore(bytes, at); }, at == 0 ? "is empty" : "is cut short");
  }
  EXPECT_EQ(saved(subject.cache), bytes);
}

TEST(Saving, ReadingTakesAnyRangeThatIsHeld) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_TURBO4, 40, 0, 300));
  subject.append(one(600));
  subject.append(one(1));
  const std::vector<float> all = subject.held(0).values;
  const Array some(KVA_FORMAT_F32, {1, kHeads, 300, 40});
  const kva_tensor values = some.tensor();
  subject.cache.read(0, 0, 250, nullptr, &values);
  const auto* found = static_cast<const float*>(values.data.handle);
  EXPECT_TRUE(same_bits({found, 300 * kHeads * 40},
                        std::span(all).subspan(250 * kHeads * 40, 300 * kHeads * 40)));
  for (const int64_t first : {127, 302}) {
    expect_refusal([&] { subject.cache.read(0, 0, first, nullptr, &values); },
                   "holds those from 128 up to 601");
  }
}

}  // namespace
}  // namespace kvattn::testing::caches
