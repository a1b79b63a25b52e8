// The KV cache, against plain attention over what was appended to it.
#include <numeric>

#include "cache_steps.h"
#include "support.h"

namespace kvattn::testing::caches {
namespace {

KVATTN_TEST_SUITE(Cache, kCpu | kGpus);
// What is the host's doing, and so the same on every backend.
KVATTN_TEST_SUITE(CacheOnHost, kReference);

constexpr uint32_t kPlain = KVA_CACHE_NO_ROTATION | KVA_CACHE_NO_KEY_MEAN;

// For a cache in f32, where any wrong key shows.
void expect_exact(Subject& subject, const Selection& chosen, kva_attention options = {}) {
  options.precision = KVA_PRECISION_EXACT;
  EXPECT_LE(subject.errors(chosen, options, true).share_of(1e-10), 1);
}

// Twice the error that a format adds to normal data as K and as V; see docs/formats.md.
double bound_for(kva_format format) {
  const kva_format_info info = kva::describe(format);
  const double bits = 8.0 * info.block_bytes / info.block_values;
  return bits > 8 ? 1.5e-4 : bits > 5 ? 8e-3 : bits > 4 ? 7e-2 : bits > 3 ? 0.14 : 0.45;
}

TEST_P(Cache, TakesPlainRowsOfAnySizeInEveryFormat) {
  const Numbers sizes{64, 80, 128, 136, 24};
  for (const kva_format format : kva::formats()) {
    if (!takes_next_case()) continue;
    kva_cache_layer layer = layer_of(format, sizes[format % 5], format % 3 == 2 ? kPlain : 0);
    layer.value_size = sizes[(format + 1) % 5];
    layer.exact_tokens = format % 2 == 0 ? 1 : KVA_NO_EXACT_TOKENS;
    Subject subject(context(), layer);
    subject.append(one(120));
    subject.append(one(13));
    EXPECT_LE(subject.errors(one(3)).mean, bound_for(format)) << kva::describe(format).name;
  }
}

TEST_P(CacheOnHost, ALatentLayerHoldsOneCopyInEveryFormat) {
  for (const kva_format format : kva::cache_formats()) {
    SCOPED_TRACE(kva::describe(format).name);
    Subject subject(context(), latent_of(format, 256, 128));
    subject.append(one(360));
    EXPECT_LE(subject.errors(one(3)).mean, bound_for(format));
    const kva_cache_info info = subject.cache.info();
    const int64_t row = kva::row_bytes(format, 256);
    // The GPUs' room after a page in a kv format is a byte for each token.
    EXPECT_EQ(info.token_bytes, kHeads * row + (kva::describe(format).header_bytes != 0 ? 1 : 0));
    const bool seals = kva::describe(format).block_values > 1;
    EXPECT_EQ(info.used_bytes,
              256 * info.token_bytes + kHeads * (seals ? (128 + 4) * 512 : 128 * row));
    const Subject::Record held = subject.held(0);
    for (size_t i = 0; i < 360 * kHeads; ++i) {
      ASSERT_TRUE(same_bits(std::span(held.values).subspan(i * 128, 128),
                            std::span(held.keys).subspan(i * 256, 128)));
    }
  }
}

TEST_P(Cache, ALatentLayerTakesOnlyKeys) {
  Subject subject(context(), latent_of(KVA_FORMAT_Q8_0, 48, 32));
  EXPECT_EQ(subject.cache.layer(0).value_format, KVA_FORMAT_Q8_0);
  subject.append(one(5));
  const Array rows = subject.random(one(1), kHeads, 48);
  DeviceCopies copies(context());
  const kva_tensor keys = copies.of(rows.tensor());
  expect_refusal([&] { subject.cache.append(kva::in_layer(0), keys, keys); },
                 "values is given, but layer 0 is latent");
  // Just one, since a GPU reports whichever it finds first.
  const auto spoil = [](const Index& at) { return at.head == 1 && at.i == 40 ? NAN : 0; };
  expect_refusal([&] { subject.append(one(1), spoil); },
                 "keys holds nan at batch 0, head 1, token 0, index 40");
  EXPECT_EQ(subject.cache.length(), 5);
  subject.append(one(1), [](const Index& at) { return at.i == 40 ? 3000.0F : 0; });
  EXPECT_EQ(subject.cache.length(), 6);

  const Subject plain(context(), layer_of(KVA_FORMAT_Q8_0, 48));
  expect_refusal([&] { plain.cache.append(kva::in_layer(0), keys); },
                 "values is null, but layer 0 is not latent");
  expect_refusal([&] { Subject(context(), latent_of(KVA_FORMAT_F16, 48, 49)); },
                 "value_size is 49, but a latent layer's V is the start of its K");
  kva_cache_layer mixed = latent_of(KVA_FORMAT_Q8_0, 48, 32);
  mixed.value_format = KVA_FORMAT_Q4_0;
  expect_refusal([&] { Subject(context(), mixed); }, "value_format is q4_0, but a latent");
}

TEST_P(Cache, TakesOddSizesInF8AndRefusesToSaturate) {
  Subject subject(context(), layer_of(KVA_FORMAT_F8_E4M3, 21));
  subject.append(one(40));
  EXPECT_LE(subject.errors(one(3)).mean, bound_for(KVA_FORMAT_F8_E4M3));
  const auto adding = [](float shift) {
    return [=](const Index& at) { return at.i == 20 ? shift : 0; };
  };
  subject.append(one(1), adding(455));
  expect_refusal([&] { subject.append(one(1), adding(475)); },
                 "f8_e4m3 needs finite values within");
}

TEST_P(Cache, ServesSequencesOfDifferentLengthsInOneCall) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32), 4);
  subject.append(Selection::even({3, 1}, 127));
  const Selection mixed = Selection::ragged({1, 0, 2, 3}, {1, 2, 22, 22, 25});
  subject.append(mixed);
  expect_exact(subject, mixed);
  expect_exact(subject, Selection::even({3, 2, 0, 3}, 1));
  EXPECT_EQ(subject.cache.length(0, 3), 130);
  EXPECT_EQ(subject.cache.length(0, 2), 0);

  const Numbers positions{40, -2};
  expect_exact(subject, Selection::even({1, 0}, 4), {.query_positions = indices_of(positions)});
}

TEST_P(Cache, CopiesSharePagesUntilTheyAreWritten) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32), 3);
  subject.append(one(150));
  const int64_t page_bytes = subject.cache.info().token_bytes * subject.cache.info().page_tokens;
  subject.copy(0, 2);
  EXPECT_EQ(subject.cache.info().used_bytes, 2 * page_bytes);

  subject.truncate(2, 140);
  subject.append(Selection::even({2}, 5));
  EXPECT_EQ(subject.cache.info().used_bytes, 3 * page_bytes);
  expect_exact(subject, Selection::even({0, 2}, 1));

  subject.reorder({2, 2, -1, 0});
  subject.truncate(3, 100);
  subject.append(Selection::even({0, 1, 2, 3}, 2));
  expect_exact(subject, Selection::even({0, 1, 2, 3}, 1));
  subject.cache.truncate(KVA_ALL_SEQUENCES, 0);
  EXPECT_EQ(subject.cache.info().used_bytes, 0);
}

TEST_P(Cache, ARingKeepsItsWindowAndGivesBackTheRest) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32, 32, 0, 50), 2);
  subject.append(one(1200));
  subject.append(Selection::even({1}, 400));
  subject.append(Selection::even({0, 1}, 3));
  EXPECT_LE(subject.cache.info().used_bytes, 6 * 128 * subject.cache.info().token_bytes);
  expect_exact(subject, Selection::even({0, 1}, 3));

  const Array mask(KVA_FORMAT_F32, {.tokens = 3, .size = 1203});
  fill(mask.tensor(),
       [](const Index& at) { return (at.i + at.token) % 3 == 0 ? -INFINITY : 0.001F * at.i; });
  expect_exact(subject, Selection::even({0, 1}, 3), {.mask = mask.tensor()});

  subject.truncate(0, 1200 - 128);
  subject.append(one(1));
  expect_exact(subject, one(1));
  expect_refusal([&] { subject.cache.truncate(0, 500); }, "it can go back to 945, or to 0");
  expect_refusal([&] { subject.errors(one(300)); }, "has dropped the first 896 tokens");
}

TEST_P(Cache, ARingFreesThePagesOfALongPrompt) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32, 32, 0, 50));
  subject.append(one(4000));
  const int64_t filled = subject.cache.info().allocated_bytes;
  subject.append(one(1));
  EXPECT_LT(subject.cache.info().allocated_bytes, filled / 2);
}

TEST_P(CacheOnHost, ARingWhoseWindowIsLiftedKeepsWhatComesAfter) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32, 2, 0, 50));
  subject.append(one(400));
  subject.append(one(1));
  EXPECT_EQ(subject.cache.dropped(), 128);
  subject.cache.set_window(0, 0);
  for (int i = 0; i < 3; ++i) subject.append(one(300));
  EXPECT_EQ(subject.cache.dropped(), 128);
  expect_refusal([&] { subject.errors(one(1)); }, "has dropped the first 128 tokens");
  expect_refusal([&] { subject.cache.truncate(0, 1300); }, "it can go back to 1301, or to 0");
  expect_refusal([&] { subject.cache.set_window(0, -1); }, "window is -1");

  subject.cache.set_window(0, 50);
  subject.truncate(0, 177);
  subject.append(one(2));
  expect_exact(subject, one(2));
}

// Sequences of one page each, but for two that share 150.
Numbers fill_unevenly(Subject& subject, int64_t count) {
  Numbers all(count);
  std::iota(all.begin(), all.end(), 0);
  subject.append(Selection::even(all, 3));
  subject.append(Selection::even({7}, 150 * 128 - 3));
  subject.copy(7, count - 3);
  return all;
}

TEST_P(CacheOnHost, ALongSequenceBesideManyShortOnesTakesNoTableForEach) {
  Subject subject(context(), layer_of(KVA_FORMAT_F32, 1), 3000);
  const Numbers all = fill_unevenly(subject, 3000);
  const kva_cache_info before = subject.cache.info();
  EXPECT_GE(before.allocated_bytes - before.used_bytes, 3000 * 32) << "the records count too";
  expect_exact(subject, Selection::even(all, 1));
  EXPECT_LT(subject.cache.info().allocated_bytes - before.allocated_bytes, 3000 * 64);
}

TEST_P(Cache, ABatchThatIsCutIntoPartsGivesEachSequenceItsOwnAnswer) {
  // Padded to an even size, so that queries and outputs pass through scratch.
  Subject subject(context(), layer_of(KVA_FORMAT_F8_E4M3, 3), 60);
  const Numbers all = fill_unevenly(subject, 60);
  Numbers starts{1};
  for (const int64_t i : all) starts.push_back(starts.back() + (i + 1) % 3);
  const Array mask(KVA_FORMAT_F32, {.batches = 4, .tokens = 2, .size = 150 * 128});
  fill(mask.tensor(), [](const Index& at) { return at.i == at.batch % 2 ? 0 : -INFINITY; });
  const double bound = 10 * bound_for(KVA_FORMAT_F8_E4M3);
  EXPECT_LE(subject.errors(Selection::even(all, 1), {.mask = mask.tensor()}).worst, bound);
  EXPECT_LE(subject.errors(Selection::ragged(all, starts), {.mask = mask.tensor()}, true).worst,
            bound);
}

TEST_P(Cache, ALayerThatTheDeviceCannotAttendToIsRefusedAtOnce) {
  const kva::Cache cache(context());
  kva_cache_layer layer = layer_of(KVA_FORMAT_TURBO4, 576);
  layer.struct_size = sizeof layer;
  layer.heads = 8;
  const auto add = [&] { cache.add_layer(layer); };
  if (context().info().memory == KVA_MEMORY_HOST) {
    add();
    expect_refusal([&] { cache.reserve(int64_t{1} << 40); }, "more than the device has",
                   KVA_OUT_OF_MEMORY);
  } else {
    expect_refusal(add, "K, in whole blocks, has head size 640", KVA_UNSUPPORTED);
  }
}

// Three channels of every key are far from zero, as in many real models.
float large_bias(const Index& at) { return at.i % 11 == 0 ? 20.0F + at.head : 0; }

TEST_P(Cache, TheKeyMeanLeavesCapsSinksAndLogSumExpsAsTheyWere) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q8_0));
  subject.append(one(230), large_bias);
  const Array sinks(KVA_FORMAT_F32, {.heads = kQueryHeads});
  fill_with(sinks.tensor(), 4);
  const double bound = bound_for(KVA_FORMAT_Q8_0);
  EXPECT_LE(subject.errors(one(3)).mean, bound);
  EXPECT_LE(subject.errors(one(3), {.softcap = 5}).mean, bound);
  EXPECT_LE(subject.errors(one(3), {.sinks = sinks.tensor()}).mean, bound);
  EXPECT_LE(subject.errors(Selection::ragged({0, 0}, {1, 2, 4}), {}, true).log_sum_exp, 2e-3);
}

TEST_P(Cache, ABadValueIsRefusedWithItsPlaceAndChangesNothing) {
  for (const kva_format format : {KVA_FORMAT_F16, KVA_FORMAT_F8_E4M3, KVA_FORMAT_Q4_0}) {
    Subject subject(context(), layer_of(format, 64), 2);
    subject.append(one(126));
    subject.copy(0, 1);
    const int64_t used = subject.cache.info().used_bytes;
    for (const auto& [value, text] :
         {std::pair(NAN, "nan"), {-INFINITY, "-inf"}, {9e6F, "9e+06"}}) {
      const Generator fault = [bad = value](const Index& at) {
        return at.batch == 1 && at.head == 1 && at.token == 3 && at.i == 41 ? bad : 0;
      };
      const std::string place =
          std::string(" holds ") + text +
          " at batch 1, head 1, token 3, index 41 (position 129 of sequence 0 in layer 0)";
      expect_refusal([&] { subject.append(Selection::even({1, 0}, 5), fault); }, "keys" + place);
      expect_refusal(
          [&] {
            subject.append(Selection::even({1, 0}, 5), nullptr, fault);
          },
          "values" + place);
    }
    context().synchronize();  // has nothing left to report
    // A GPU had given each of the two its own copy of their page before it found the fault.
    EXPECT_EQ(subject.cache.info().used_bytes,
              context().info().memory == KVA_MEMORY_HOST ? used : 2 * used);
    EXPECT_EQ(subject.cache.length(0, 1), 126);
    subject.append(Selection::even({1, 0}, 1));
    EXPECT_LE(subject.errors(Selection::even({0, 1}, 3)).mean, bound_for(format));
  }
}

TEST_P(Cache, TakesLargeValuesUnlessABlocksScaleWouldOverflow) {
  for (const int64_t exact_tokens : {int64_t{1}, KVA_NO_EXACT_TOKENS}) {
    kva_cache_layer layer = layer_of(KVA_FORMAT_TURBO4, 128);
    layer.exact_tokens = exact_tokens;
    Subject subject(context(), layer);
    const auto in_a_row = [](float shift) {
      return [=](const Index& at) { return at.head == 1 && at.token == 2 ? shift : 0; };
    };
    subject.append(one(3), nullptr, in_a_row(3000));
    expect_refusal([&] { subject.append(one(4), nullptr, in_a_row(60000)); },
                   "(position 5 of sequence 0 in layer 0); turbo4 needs finite values whose block");
    EXPECT_EQ(subject.cache.length(), 3);
    EXPECT_LE(subject.errors(one(1)).mean, bound_for(KVA_FORMAT_TURBO4));
  }
}

TEST_P(CacheOnHost, PreparingChangesNoLengthAndNoAnswer) {
  Steps plain(context(), 126);
  Steps prepared(context(), 126);
  for (int step = 0; step < 5; ++step) {
    prepared.prepare();
    EXPECT_EQ(prepared.lengths(), plain.lengths());
    EXPECT_TRUE(same_bits(prepared.take(step), plain.take(step)));
  }
}

TEST_P(CacheOnHost, RotationAndTheKeyMeanEachRescueBiasedKeys) {
  const auto error_with = [&](uint32_t flags) {
    Subject subject(context(), layer_of(KVA_FORMAT_Q4_0, 64, flags));
    subject.append(one(620), [](const Index& at) { return at.i % 32 == 7 ? 12.0F : 0; });
    return subject.errors(one(30)).mean;
  };
  const double plain = error_with(kPlain);
  EXPECT_LT(error_with(KVA_CACHE_NO_KEY_MEAN), plain / 2);
  EXPECT_LT(error_with(KVA_CACHE_NO_ROTATION), plain / 4);
  EXPECT_LT(error_with(0), plain / 4);
}

TEST_P(CacheOnHost, ALongPromptGoesInStepsOfTheSameRoom) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q8_0, 8, 0, 40));
  subject.append(one(2100), large_bias);
  const Array mask(KVA_FORMAT_F16, {.tokens = 2100, .size = 2100});
  fill(mask.tensor(), [](const Index& at) { return (at.i + at.token) % 5 == 1 ? -INFINITY : 0; });
  subject.errors(one(1024), {.mask = mask.tensor()}, true);
  const int64_t allocated = subject.cache.info().allocated_bytes;
  EXPECT_LE(subject.errors(one(2100), {.mask = mask.tensor()}, true).mean,
            bound_for(KVA_FORMAT_Q8_0));
  EXPECT_EQ(subject.cache.info().allocated_bytes, allocated);
}

TEST_P(CacheOnHost, AnyRunOfOperationsKeepsWhatWasAppended) {
  for (const int64_t window : {0, 70}) {
    Subject subject(context(), layer_of(KVA_FORMAT_F32, 2, 0, window), 3);
    std::mt19937 engine(window);
    for (int turn = 0; turn < 300; ++turn) {
      const auto a = static_cast<int64_t>(engine() % 3);
      const int64_t b = (a + 1 + engine() % 2) % 3;
      const Selection chosen = Selection::even({a, b}, 1 + engine() % (turn % 4 == 0 ? 200 : 3));
      subject.append(chosen);
      expect_exact(subject, Selection::even({b, a}, 1));
      if (engine() % 3 == 0)
        subject.truncate(
            a, std::max<int64_t>(subject.cache.length(0, a) - engine() % chosen.tokens, 0));
      if (engine() % 5 != 0) continue;
      subject.cache.copy(a, b);
      subject.records[b] = subject.records[a];
    }
    subject.cache.truncate(KVA_ALL_SEQUENCES, 0);
    EXPECT_EQ(subject.cache.info().used_bytes, 0);
  }
}

TEST_P(CacheOnHost, CountsItsBytesAndStopsAtItsCapacity) {
  Subject subject(context(), layer_of(KVA_FORMAT_F16, 80), 2, 300);
  subject.cache.add_layer({sizeof(kva_cache_layer), 3, 80, 64, KVA_FORMAT_Q4_0, KVA_FORMAT_TURBO3,
                           0, 0, KVA_NO_EXACT_TOKENS});
  constexpr int64_t kFirst = 2 * (160 + 160);
  constexpr int64_t kBoth = kFirst + 3 * (3 * 18 + 50);
  EXPECT_EQ(subject.cache.info().token_bytes, kBoth);
  constexpr int64_t kTables = 8 << 10;
  EXPECT_LT(subject.cache.info().allocated_bytes, 512);
  subject.append(one(100));
  expect_refusal([&] { subject.append(one(100), [](const Index&) { return NAN; }); }, "holds nan");
  EXPECT_EQ(subject.cache.info().used_bytes, 128 * kFirst);

  subject.cache.reserve(300);
  const int64_t reserved = subject.cache.info().allocated_bytes;
  const int64_t scratch = 2 * 100 * 2 * 80 * 4;  // for explaining the refusal
  EXPECT_GT(reserved, 2 * 384 * kBoth + scratch);
  EXPECT_LT(reserved, 2 * 384 * kBoth + scratch + kTables);
  subject.append(Selection::even({0, 1}, 199));
  expect_refusal(
      [&] {
        subject.append(Selection::even({1, 0}, 2));
      },
      "sequence 0 of layer 0 is at position 299, so 2 more tokens would pass the capacity of 300",
      KVA_CACHE_FULL);
  EXPECT_EQ(subject.cache.length(0, 1), 199);
  EXPECT_NEAR(subject.cache.info().allocated_bytes, reserved, kTables);
}

TEST_P(CacheOnHost, NamesItsKernelAndRefusesBadArguments) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q5_0), 2);
  const kva::Cache& cache = subject.cache;
  const Array q = subject.random(one(1), kQueryHeads, 32);
  const Array output = subject.random(one(1), kQueryHeads, 32);
  const kva_attention sound = kva::attention(q.tensor(), {}, {}, output.tensor());
  EXPECT_THAT(cache.plan(kva::in_layer(0), sound).kernel, HasSubstr("K=q5_0"));
  cache.attend(kva::in_layer(0), sound);
  EXPECT_THAT(values_of(output.tensor()), Each(0));

  kva_attention with_keys = sound;
  with_keys.k = q.tensor();
  const Array narrow = subject.random(one(1), kQueryHeads, 16);
  for (const auto& [call, message] : std::vector<std::pair<std::function<void()>, std::string>>{
           {[&] { cache.attend(kva::in_layer(1), sound); }, "layer is 1, but the cache has 1"},
           {[&] { cache.attend(kva::in_layer(0), with_keys); }, "k is given, but the cache"},
           {[&] {
              cache.attend(kva::in_layer(0),
                           kva::attention(narrow.tensor(), {}, {}, output.tensor()));
            },
            "has head size 32, but q has 16"},
           {[&] { cache.append(kva::in_layer(0), q.tensor(), q.tensor()); }, "keys has shape"},
           {[&] {
              subject.append(Selection::even({1, 1}, 1));
            },
            "sequences names 1 twice"},
           {[&] { subject.append(Selection::even({2}, 1)); },
            "names sequence 2, but the cache has 2"},
           {[&] {
              subject.append(Selection::ragged({0, 1}, {0, 3, 2}));
            },
            "starts[2] is 2"},
           {[&] { cache.truncate(0, -1); }, "length is -1"},
           {[&] { cache.copy(0, 2); }, "to names sequence 2"},
           {[&] {
              cache.reorder(indices_of({0, -2}));
            },
            "sources names sequence -2"},
           {[&] {
              cache.add_layer({sizeof(kva_cache_layer), 1, 32, 0, 1, 1});
            },
            "value_size is 0"},
           {[&] {
              kva::Cache(context(), {sizeof(kva_cache_options), -1});
            },
            "sequences is -1"}}) {
    expect_refusal(call, message);
  }
  EXPECT_EQ(cache.info().layers, 1);
  EXPECT_EQ(cache.info().sequences, 2);
}

}  // namespace
}  // namespace kvattn::testing::caches
