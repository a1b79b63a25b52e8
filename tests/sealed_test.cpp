// Exact tokens and sealed pages.
#include "cache_subject.h"
#include "support.h"

namespace kvattn::testing::caches {
namespace {

KVATTN_TEST_SUITE(Sealed, kCpu | kGpus);
KVATTN_TEST_SUITE(SealedOnCpu, kCpu);
KVATTN_TEST_SUITE(CacheLists, kCpu | kReference);
KVATTN_TEST_SUITE(CacheListsOnGpu, kGpus);

kva_cache_layer pair_of(kva_format keys, kva_format values, int64_t size) {
  return {.key_size = size, .value_size = size, .key_format = keys, .value_format = values};
}

// A bias that rotary positions turn, so that each page has a mean of its own.
Generator turning_bias(float length, int64_t first_position = 0, float rate = 4e-3F) {
  return [=](const Index& at) {
    const float angle = rate * static_cast<float>(first_position + at.token) + at.head;
    return at.i == 3 ? length * std::cos(angle) : at.i == 11 ? length * std::sin(angle) : 0;
  };
}

// The squared error of what is held of some tokens' K.
double key_error(const Subject& subject, int64_t sequence, int64_t first, int64_t end) {
  const std::vector<float> held = subject.held(sequence).keys;
  const int64_t size = kHeads * subject.layer.key_size;
  double sum = 0;
  for (int64_t i = first * size; i < end * size; ++i)
    sum += std::pow(held[i] - subject.records[sequence].keys[i], 2);
  return sum / static_cast<double>((end - first) * size);
}
constexpr double kErrorOfF16 = 1e-6;

// Hides so many first keys of each sequence.
Array padding_mask(const Numbers& padding, int64_t queries, int64_t keys) {
  Array mask(KVA_FORMAT_F16, {.batches = std::ssize(padding), .tokens = queries, .size = keys});
  fill(mask.tensor(), [&](const Index& at) { return at.i < padding[at.batch] ? -INFINITY : 0; });
  return mask;
}

void expect_kernels_within(Subject& subject, const Selection& chosen, kva_attention options,
                           double bound, double exact_bound) {
  subject.trusts_cache = true;
  for (const kva_precision precision : {KVA_PRECISION_DEFAULT, KVA_PRECISION_EXACT}) {
    options.precision = precision;
    const Errors errors = subject.errors(chosen, options, true);
    EXPECT_LE(errors.share_of(precision == KVA_PRECISION_EXACT ? exact_bound : bound), 1)
        << kva::describe(subject.layer.key_format).name << "/"
        << kva::describe(subject.layer.value_format).name << " of " << subject.layer.key_size
        << ", " << chosen.tokens << " queries, precision " << precision << ": mean " << errors.mean
        << ", worst " << errors.worst << ", log-sum-exp " << errors.log_sum_exp;
  }
}

void expect_kernels_within_table(const kva::Context& context, kva_cache_layer layer, double bound,
                                 int64_t most_queries = 10) {
  layer.exact_tokens = 1;
  Subject subject(context, layer);
  subject.append(one(275), turning_bias(8));
  for (const int64_t queries : {int64_t{1}, most_queries})
    expect_kernels_within(subject, one(queries), {}, bound, 1e-10);
}

TEST_P(Sealed, KernelsReadEachUniformFormatAsKAndAsV) {
  for (const kva_cache_layer& layer :
       {pair_of(KVA_FORMAT_KV2, KVA_FORMAT_KV5, 48), pair_of(KVA_FORMAT_KV3, KVA_FORMAT_KV4, 80),
        pair_of(KVA_FORMAT_KV4, KVA_FORMAT_KV3, 128), pair_of(KVA_FORMAT_KV5, KVA_FORMAT_KV2, 16)})
    expect_kernels_within_table(context(), layer, 2e-4);
}

TEST_P(Sealed, EveryFormatGoesWithAUniformOne) {
  const Numbers sizes{64, 112, 24, 160, 256};
  for (const kva_format format : kva::formats()) {
    const kva_format uniform = KVA_FORMAT_KV2 + format % 4;
    if (takes_next_case())
      expect_kernels_within_table(context(), pair_of(format, uniform, sizes[format % 5]), 2e-4);
    if (takes_next_case())
      expect_kernels_within_table(context(), pair_of(uniform, format, sizes[format % 4]), 2e-4);
  }
}

TEST_P(Sealed, MasksCapsSinksAndSlopesReachEverySegment) {
  kva_cache_layer layer = layer_of(KVA_FORMAT_Q8_0);
  layer.exact_tokens = 5;
  Subject subject(context(), layer, 3);
  subject.append(Selection::ragged({0, 1, 2}, {0, 270, 420, 440}), turning_bias(8));
  // The first tokens of sequence 0 straddle two pages, and those of sequence 2 are still open.
  const Numbers padding{126, 0, 7};
  const Array mask(KVA_FORMAT_F32, {.batches = 3, .tokens = 9, .size = 270});
  fill(mask.tensor(), [&](const Index& at) {
    return at.i < padding[at.batch] ? -INFINITY : std::sin(0.1F * at.i + at.token);
  });
  const Array sinks(KVA_FORMAT_F32, {.heads = kQueryHeads});
  fill_with(sinks.tensor(), 3);
  expect_kernels_within(subject, Selection::even({0, 1, 2}, 1),
                        {.mask = mask.tensor(), .sinks = sinks.tensor()}, 1e-5, 1e-10);
  EXPECT_LT(key_error(subject, 0, 126, 130), kErrorOfF16);
  EXPECT_GT(key_error(subject, 0, 0, 4), 10 * kErrorOfF16);
  expect_kernels_within(subject, Selection::ragged({0, 1, 2}, {1, 10, 11, 13}),
                        {.mask = mask.tensor(), .softcap = 4}, 1e-5, 1e-10);
  // Padding is still there for a query that does see it.
  expect_kernels_within(subject, Selection::even({1, 0}, 2), {.alibi_max_bias = 8}, 1e-5, 1e-10);
}

TEST_P(Sealed, ForksAndTruncationsKeepWhatWasAppended) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q8_0, 32, 0, 300), 2);
  subject.append(one(360), turning_bias(8));
  subject.copy(0, 1);
  subject.cache.seal();
  subject.truncate(1, 140);
  subject.append(Selection::even({0, 1}, 3));
  EXPECT_LE(subject.errors(Selection::even({0, 1}, 1)).mean, 2e-4);
  subject.append(Selection::even({0, 1}, 250));
  subject.append(Selection::even({0, 1}, 1));
  EXPECT_EQ(subject.cache.dropped(), 128);
  EXPECT_LE(subject.errors(Selection::even({0, 1}, 1)).mean, 4e-4);
}

// V ends with a rotated run, inside one, inside a block, and with K.
TEST_P(Sealed, ALatentIsReadAsKAndAsVInEveryFormat) {
  const std::array<std::pair<int64_t, int64_t>, 4> sizes{
      {{48, 32}, {160, 128}, {64, 21}, {40, 40}}};
  for (int number = 0; const kva_format format : kva::cache_formats()) {
    const auto [key_size, value_size] = sizes[number++ % sizes.size()];
    const kva_format_info info = kva::describe(format);
    if (!takes_next_case()) continue;
    expect_kernels_within_table(context(), latent_of(format, key_size, value_size),
                                info.block_bytes >= info.block_values ? 1e-5 : 2e-4, 36);
  }
}

TEST_P(Sealed, TheWidestLatentIsWithinTheTable) {
  for (const kva_format format : Numbers{KVA_FORMAT_KV4, KVA_FORMAT_Q5_0}) {
    if (takes_next_case())
      expect_kernels_within_table(context(), latent_of(format, 576, 512), 2e-4);
  }
}

TEST_P(Sealed, ALatentLayerKeepsWhatWasAppendedThroughForksAndRings) {
  for (const int64_t exact_tokens : {int64_t{0}, KVA_NO_EXACT_TOKENS}) {
    kva_cache_layer layer = latent_of(KVA_FORMAT_Q8_0, 48, 32);
    layer.window = 300;
    layer.exact_tokens = exact_tokens;
    Subject subject(context(), layer, 2);
    subject.append(one(360));
    subject.copy(0, 1);
    subject.cache.seal();
    subject.truncate(1, 140);
    subject.append(Selection::even({0, 1}, 250));
    subject.append(Selection::even({0, 1}, 1));
    EXPECT_EQ(subject.cache.dropped(), 128);
    EXPECT_LE(subject.errors(Selection::even({0, 1}, 1)).mean, 2e-4);
  }
}

TEST_P(SealedOnCpu, LatentsOfRealModelsAreWithinTheTable) {
  for (const kva_format format : Numbers{KVA_FORMAT_Q4_0, KVA_FORMAT_TURBO3, KVA_FORMAT_KV3}) {
    for (const auto& [key_size, value_size] : {std::pair(576, 512), {288, 256}}) {
      Subject subject(context(), latent_of(format, key_size, value_size));
      subject.query_heads = 64;
      subject.append(one(230), [](const Index& at) { return at.i % 23 == 1 ? 20.0F : 0; });
      expect_kernels_within(subject, one(1), {}, 5e-4, 1e-8);
    }
  }
}

// A list for each sequence: its first and last tokens, and then others that it holds, in no order
// and with padding among them.
Numbers lists_for(const Subject& subject, const Selection& chosen, int64_t entries) {
  std::mt19937 engine(2);
  Numbers lists;
  for (const int64_t sequence : chosen.sequences) {
    const int64_t first = subject.cache.dropped(0, sequence);
    const int64_t held = subject.cache.length(0, sequence) - first;
    lists.insert(lists.end(), {first + held - 1, first + 1, first + 3, first + 4});
    for (int64_t i = 4; i < entries; ++i)
      lists.push_back(i % 9 == 0 ? -i : first + static_cast<int64_t>(engine() % held));
  }
  return lists;
}

TEST_P(CacheLists, ReachEverySegmentInEveryFormat) {
  const std::vector<kva_format> formats = kva::cache_formats();
  for (size_t i = 0; i < formats.size(); ++i) {
    kva_cache_layer apart = pair_of(formats[i], formats[(i + 7) % formats.size()], 40);
    apart.value_size = 21;
    for (kva_cache_layer layer : {apart, latent_of(formats[i], 48, 32)}) {
      if (!takes_next_case()) continue;
      layer.exact_tokens = i % 4 == 3 ? KVA_NO_EXACT_TOKENS : 1;
      Subject subject(context(), layer);
      subject.query_heads = i % 2 == 0 ? 4 : 32;
      subject.append(one(275), turning_bias(8));
      const Numbers lists = lists_for(subject, one(1), 150);
      for (const int64_t queries : {1, 9})
        expect_kernels_within(subject, one(queries), {.key_rows = indices_of(lists)}, 1e-5, 1e-10);
    }
  }
}

TEST_P(CacheLists, AreWithinTheTableOnHardData) {
  const Generator offset = [](const Index& at) { return at.i % 23 == 1 ? 60.0F : 0; };
  for (const Generator& keys : {offset, turning_bias(150, 0, 1e-3F)}) {
    Subject subject(context(), layer_of(KVA_FORMAT_Q8_0, 64));
    subject.query_heads = 32;
    subject.query_bias = [](const Index& at) { return at.i % 23 == 1 ? 8.0F : 0; };
    subject.append(one(370), keys);
    const Numbers lists = lists_for(subject, one(1), 200);
    expect_kernels_within(subject, one(1), {.key_rows = indices_of(lists)}, 1e-4, 1e-8);
  }
}

TEST_P(CacheLists, GoWithMasksSinksRingsAndRaggedBatches) {
  kva_cache_layer layer = pair_of(KVA_FORMAT_KV4, KVA_FORMAT_Q8_0, 16);
  layer.window = 200;
  Subject subject(context(), layer, 3);
  subject.append(Selection::ragged({0, 1, 2}, {0, 500, 860, 880}), turning_bias(8));
  subject.append(Selection::even({0, 1, 2}, 1));
  subject.truncate(1, 250);
  subject.append(Selection::even({1}, 3));  // its last page is sealed in part
  ASSERT_EQ(subject.cache.dropped(), 128);
  const Array mask(KVA_FORMAT_F32, {.batches = 3, .tokens = 260, .size = 70});
  fill(mask.tensor(), [](const Index& at) {
    return (at.i + at.token + at.batch) % 3 != 0 ? -INFINITY : std::sin(0.1F * at.i);
  });
  const Array sinks(KVA_FORMAT_F32, {.heads = kQueryHeads});
  fill_with(sinks.tensor(), 3);
  // In the second, a sequence takes two steps by itself.
  for (const Selection& chosen :
       {Selection::even({2, 0, 1}, 2), Selection::ragged({2, 0, 1}, {1, 3, 263, 264})}) {
    const Numbers wide = lists_for(subject, chosen, 70);
    const std::vector<int32_t> lists(wide.begin(), wide.end());
    expect_kernels_within(subject, chosen,
                          {.mask = mask.tensor(),
                           .sinks = sinks.tensor(),
                           .softcap = 4,
                           .key_rows = kva::indices(lists.data(), std::ssize(lists))},
                          1e-5, 1e-10);
  }
}

TEST_P(CacheLists, TheirMaskMarksNoTokenAsPadding) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q4_0));
  subject.append(one(230));
  const Array mask(KVA_FORMAT_F32, {.size = 230});
  fill_with(mask.tensor(), -INFINITY);
  const Numbers lists = lists_for(subject, one(1), 230);
  EXPECT_THAT(subject.answer(one(1), {.mask = mask.tensor(), .key_rows = indices_of(lists)}),
              Each(0.0F));
  EXPECT_LT(key_error(subject, 0, 0, 4), kErrorOfF16);
  EXPECT_GT(key_error(subject, 0, 4, 128), 100 * kErrorOfF16);
}

TEST_P(CacheLists, RefuseTokensThatAreNotHeldAndPositions) {
  Subject subject(context(), layer_of(KVA_FORMAT_Q8_0, 32, 0, 10), 2);
  const Selection both = Selection::even({1, 0}, 1);
  subject.append(Selection::even({0, 1}, 300));
  subject.append(both);
  const auto refused = [&](const Numbers& lists, kva_attention options, const char* message,
                           kva_status status = KVA_INVALID_ARGUMENT) {
    options.key_rows = indices_of(lists);
    expect_refusal([&] { subject.answer(both, options); }, message, status);
  };
  refused({128, 300, -1, 301}, {}, "token 301 in entry 1 of list 1, but sequence 0 of layer 0");
  refused({127, 200}, {}, "holds those from 128 up to 301; its ring has dropped the others");
  refused({200, 200, 200}, {}, "key_rows has 3 entries");
  const Numbers lists{200, 200};
  refused(lists, {.window = KVA_WINDOW_CAUSAL}, "window is 1", KVA_UNSUPPORTED);
  refused(lists, {.alibi_max_bias = 8}, "alibi_max_bias is 8", KVA_UNSUPPORTED);
  refused(lists, {.query_positions = indices_of(lists)}, "query_positions is", KVA_UNSUPPORTED);
}

TEST_P(CacheListsOnGpu, AreRefused) {
  Subject subject(context(), layer_of(KVA_FORMAT_F16));
  subject.append(one(1));
  const Numbers lists{0};
  expect_refusal([&] { subject.answer(one(1), {.key_rows = indices_of(lists)}); },
                 "the cache is on a GPU, which takes no row lists", KVA_UNSUPPORTED);
}

TEST_P(SealedOnCpu, AListGivesTheSameBitsOnAnyThreadsInAFlatWorkspace) {
  const auto answer = [&](int threads) {
    const kva::Context own(options(threads));
    Subject subject(own, latent_of(KVA_FORMAT_KV4, 48, 32));
    subject.query_heads = 32;
    subject.append(one(400));
    subject.answer(one(1), {.key_rows = indices_of(lists_for(subject, one(1), 10))});
    const int64_t workspace = own.info().workspace_bytes;
    const int64_t allocated = subject.cache.info().allocated_bytes;
    const std::vector<float> result =
        subject.answer(one(1), {.key_rows = indices_of(lists_for(subject, one(1), 1500))});
    EXPECT_EQ(own.info().workspace_bytes, workspace);
    EXPECT_EQ(subject.cache.info().allocated_bytes, allocated);
    return result;
  };
  EXPECT_TRUE(same_bits(answer(1), answer(5)));
}

TEST_P(SealedOnCpu, KernelsAreWithinTheTableOnHardData) {
  const Generator offset = [](const Index& at) { return at.i % 23 == 1 ? 60.0F : 0; };
  // After the rotation, all of such a key's levels are large.
  const Generator one_channel = [](const Index& at) { return at.i == 5 ? at.token % 7 * 9.0F : 0; };
  const Generator loud_rows = [](const Index& at) {
    return at.token % 37 == 9 ? 1000 * std::sin(at.i * at.token + 1.0F) : 0;
  };
  for (kva_format format = KVA_FORMAT_KV2; format <= KVA_FORMAT_KV5; ++format) {
    for (const auto& [keys, values] : {std::pair<Generator, Generator>(offset, nullptr),
                                       {turning_bias(150, 0, 1e-3F), nullptr},
                                       {one_channel, nullptr},
                                       {nullptr, loud_rows}}) {
      Subject subject(context(), layer_of(format, 64));
      subject.query_heads = 8;
      subject.append(one(370), keys, values);
      if (keys) subject.query_bias = [](const Index& at) { return at.i % 23 == 1 ? 8.0F : 0; };
      for (const int64_t queries : {1, 12})
        expect_kernels_within(subject, one(queries), {}, 5e-4, 1e-8);
    }
  }
}

TEST_P(SealedOnCpu, EachBitTakesAwayMostOfTheError) {
  const std::array errors{0.2, 0.05, 0.0125, 0.0031};
  for (kva_format format = KVA_FORMAT_KV2; format <= KVA_FORMAT_KV5; ++format) {
    Subject subject(context(), layer_of(format, 80));
    subject.append(one(360), [](const Index& at) { return at.i == 7 ? 50.0F : 0; });
    subject.cache.seal();
    const double bound = errors[format - KVA_FORMAT_KV2];
    EXPECT_LT(key_error(subject, 0, 4, 256), bound);
    EXPECT_GT(key_error(subject, 0, 4, 256), bound / 2);
    EXPECT_LT(subject.errors(one(8)).mean, 2.2 * bound);
  }
}

TEST_P(SealedOnCpu, QueriesSteerTheErrorOfKeysAwayFromThemselves) {
  for (const int64_t size : {48, 192}) {
    const auto error_in_channel = [&](bool attends) {
      Subject subject(context(), layer_of(KVA_FORMAT_KV3, size));
      subject.query_bias = [=](const Index& at) { return at.i == size - 5 ? 30.0F : 0; };
      subject.append(one(230));
      if (attends) subject.answer(one(230));
      subject.cache.seal();
      const std::vector<float> held = subject.held(0).keys;
      double sum = 0;
      for (int64_t i = size - 5; i < 128 * kHeads * size; i += size)
        sum += std::pow(held[i] - subject.records[0].keys[i], 2);
      return sum;
    };
    EXPECT_LT(error_in_channel(true), error_in_channel(false) / 4) << size;
  }
}

TEST_P(SealedOnCpu, QueriesThatAllPointOneWayRuinNoKey) {
  Subject subject(context(), layer_of(KVA_FORMAT_KV2, 64));
  subject.query_bias = [](const Index& at) { return at.i == 3 ? 400.0F : 0; };
  subject.append(one(230));
  subject.answer(one(230));
  subject.cache.seal();
  double worst = 0;
  for (int64_t token = 0; token < 128; ++token)
    worst = std::max(worst, key_error(subject, 0, token, token + 1));
  EXPECT_LT(worst, 1);
}

// Even weights and queries of one sign, with the greatest codes, are too much for sums in int16.
TEST_P(SealedOnCpu, TheGreatestSumsDoNotOverflow) {
  for (const kva_format format : {KVA_FORMAT_KV3, KVA_FORMAT_KV4, KVA_FORMAT_KV5}) {
    Subject subject(context(),
                    layer_of(format, 128, KVA_CACHE_NO_ROTATION | KVA_CACHE_NO_KEY_MEAN));
    const auto by_token = [](const Index& at) { return at.token % 64 == 0 ? -300.0F : 300.0F; };
    subject.append(one(360), by_token, [](const Index&) { return -300; });
    subject.query_bias = [](const Index&) { return 300; };
    subject.cache.seal();
    subject.trusts_cache = true;
    const Errors errors = subject.errors(one(1), {.softcap = 1}, true);
    EXPECT_LT(errors.worst, 2e-4);
    EXPECT_LT(errors.log_sum_exp, 1e-2);
  }
}

// Threads share the rotations and the merge in pieces that cross from one sequence to the next.
TEST_P(SealedOnCpu, ABatchOfLongPromptsIsRightOnSeveralThreads) {
  const kva::Context several(options(3));
  Subject subject(several, layer_of(KVA_FORMAT_KV4, 64), 3);
  subject.trusts_cache = true;
  subject.append(Selection::even({0, 1, 2}, 340));
  const Errors errors =
      subject.errors(Selection::even({0, 1, 2}, 100), {.precision = KVA_PRECISION_EXACT}, true);
  EXPECT_LE(errors.share_of(1e-10), 1);
}

TEST_P(SealedOnCpu, OnlyACallWithEnoughWorkWakesThreads) {
  int wakings = 0;
  kva_context_options counted = options(2);
  counted.parallel_for_user = &wakings;
  counted.parallel_for = [](void* user, int32_t count, void (*task)(void*, int32_t), void* work) {
    ++*static_cast<int*>(user);
    for (int32_t i = 0; i < count; ++i) task(work, i);
  };
  const kva::Context own(counted);
  Subject subject(own, layer_of(KVA_FORMAT_F16, 64));
  for (const int expected : {0, 1}) {
    subject.append(one(300));
    subject.answer(one(1));
    EXPECT_EQ(wakings, expected);
  }
}

TEST_P(SealedOnCpu, ASequenceGetsTheSameBitsAloneAndBesideOthersOnAnyThreads) {
  for (const kva_format format :
       std::initializer_list<kva_format>{KVA_FORMAT_KV4, KVA_FORMAT_Q4_0}) {
    const Array rows(KVA_FORMAT_F32, {1, kHeads, 900, 32});
    fill(rows.tensor(), [](const Index& at) {
      return std::sin(at.token * (at.i + 1.0F) + at.head) * (at.token < 400 ? 1 : 300);
    });
    const kva::Context single(options(1));
    Subject alone(single, layer_of(format));
    Subject beside(context(), layer_of(format), 2);
    const Array wanted(KVA_FORMAT_F32, {1, kHeads, 900, 32});
    const Array found(KVA_FORMAT_F32, {1, kHeads, 900, 32});
    // The other sequence is loud, comes first, and is sealed at other times.
    for (int64_t first = 0; const int64_t count : {3, 260, 1, 70, 1}) {
      const kva_tensor own = token_range(rows.tensor(), first, count);
      alone.cache.append(kva::in_layer(0), own, own);
      alone.cache.attend(kva::in_layer(0),
                         kva::attention(own, {}, {}, token_range(wanted.tensor(), 0, count)));
      const Array both(KVA_FORMAT_F32, {1, kHeads, 150 + count, 32});
      reference().decode(token_range(rows.tensor(), 400 + first, 150),
                         token_range(both.tensor(), 0, 150));
      reference().decode(own, token_range(both.tensor(), 150, count));
      const Selection mixed = Selection::ragged({0, 1}, {0, 150, 150 + count});
      beside.cache.append(mixed.batch(), both.tensor(), both.tensor());
      beside.append(one(1));
      beside.cache.attend(
          mixed.batch(),
          kva::attention(both.tensor(), {}, {}, token_range(found.tensor(), 0, 150 + count)));
      EXPECT_TRUE(same_bits(values_of(token_range(found.tensor(), 150, count)),
                            values_of(token_range(wanted.tensor(), 0, count))));
      first += count;
    }
  }
}

TEST(Sealing, ALongPromptGetsTheSameBitsBesideASealedSequence) {
  const kva::Context context;
  const auto answer = [&](int64_t others_tokens) {
    Subject subject(context, layer_of(KVA_FORMAT_KV4), 2);
    subject.append(Selection::even({1}, 300));
    subject.truncate(1, others_tokens);
    subject.append(Selection::even({0, 1}, 260));
    std::vector<float> both = subject.answer(Selection::even({0, 1}, 260));
    both.resize(both.size() / 2);
    return both;
  };
  EXPECT_TRUE(same_bits(answer(300), answer(0)));
}

TEST(Sealing, TheFirstTokensAndTheLatestStayExact) {
  const kva::Context context;
  for (const int64_t exact : {0, 10, 200}) {
    kva_cache_layer layer = layer_of(KVA_FORMAT_Q4_0);
    layer.exact_tokens = exact;
    Subject subject(context, layer);
    const int64_t due = 128 + (exact == 0 ? 96 : exact);
    subject.append(one(due));
    subject.cache.seal();
    EXPECT_LT(key_error(subject, 0, 0, due), kErrorOfF16);
    subject.append(one(1));
    subject.answer(one(2));
    EXPECT_LT(key_error(subject, 0, 0, due), kErrorOfF16) << "a query is too near the page";
    subject.answer(one(1));
    EXPECT_LT(key_error(subject, 0, 0, 4), kErrorOfF16);
    EXPECT_GT(key_error(subject, 0, 4, 5), 1e-3);
    EXPECT_GT(key_error(subject, 0, 127, 128), 1e-3);
    EXPECT_LT(key_error(subject, 0, 128, due + 1), kErrorOfF16);
  }
}

TEST(Sealing, WithoutExactTokensRowsAreEncodedAtOnceOrWhenTheirPageIsFull) {
  const kva::Context context;
  for (const kva_format format :
       std::initializer_list<kva_format>{KVA_FORMAT_Q4_0, KVA_FORMAT_KV4}) {
    kva_cache_layer layer = layer_of(format);
    layer.exact_tokens = KVA_NO_EXACT_TOKENS;
    Subject subject(context, layer);
    subject.append(one(130));
    subject.cache.seal();
    EXPECT_GT(key_error(subject, 0, 0, 4), 1e-3);
    EXPECT_EQ(key_error(subject, 0, 128, 130) > 1e-3, format == KVA_FORMAT_Q4_0);
    EXPECT_LE(subject.errors(one(2)).mean, 0.05);
  }
}

TEST(Sealing, NothingDependsOnTheSizesOfAppends) {
  const kva::Context context;
  const Array rows(KVA_FORMAT_F32, {1, kHeads, 400, 32});
  fill(rows.tensor(), [](const Index& at) { return 9 + std::sin(at.token * (at.i + 1.0F)); });
  const auto held_after = [&](const Numbers& ends) {
    Subject subject(context, layer_of(KVA_FORMAT_KV3));
    for (int64_t first = 0; const int64_t end : ends) {
      const kva_tensor some = token_range(rows.tensor(), first, end - first);
      const Array output(KVA_FORMAT_F32, shape_of(some));
      subject.cache.append(kva::in_layer(0), some, some);
      subject.cache.attend(kva::in_layer(0), kva::attention(some, {}, {}, output.tensor()));
      first = end;
    }
    subject.cache.seal();
    return subject.held(0).keys;
  };
  EXPECT_TRUE(same_bits(held_after({1, 2, 193, 194, 400}), held_after({400})));
}

TEST(Sealing, WhatPaddingHoldsChangesNoBit) {
  const kva::Context context;
  const auto answer_with = [&](float padding) {
    Subject subject(context, layer_of(KVA_FORMAT_KV4));
    const Generator in_padding = [=](const Index& at) { return at.token < 150 ? padding : 0; };
    subject.append(one(400), in_padding, in_padding);
    subject.query_bias = in_padding;
    subject.answer(one(400), {.mask = padding_mask({150}, 400, 400).tensor()});
    subject.query_bias = nullptr;
    subject.append(one(1));
    EXPECT_LT(key_error(subject, 0, 150, 154), kErrorOfF16);
    return subject.answer(one(1), {.mask = padding_mask({150}, 1, 401).tensor()});
  };
  EXPECT_TRUE(same_bits(answer_with(300), answer_with(0)));
}

TEST(Sealing, ARejectedDraftLeavesNoTrace) {
  const kva::Context context;
  const auto answer_after = [&](float draft) {
    Subject subject(context, layer_of(KVA_FORMAT_KV4));
    subject.append(one(250));
    subject.answer(one(250));
    subject.query_bias = [=](const Index& /*at*/) { return draft; };
    subject.append(one(20), subject.query_bias);
    subject.answer(one(20));
    subject.query_bias = nullptr;
    subject.truncate(0, 250);
    subject.append(one(150));
    return subject.answer(one(1));
  };
  EXPECT_TRUE(same_bits(answer_after(100), answer_after(0)));
}

TEST(Sealing, APromptThatIsUsedAgainAndAgainKeepsItsBits) {
  const kva::Context context;
  for (const kva_format format :
       std::initializer_list<kva_format>{KVA_FORMAT_KV3, KVA_FORMAT_Q4_0, KVA_FORMAT_TURBO4}) {
    Subject subject(context, layer_of(format, 64));
    subject.append(one(400), turning_bias(8));
    subject.cache.seal();
    subject.truncate(0, 170);
    const Subject::Record prompt = subject.held(0);
    for (int turn = 0; turn < 3; ++turn) {
      subject.append(one(200), turning_bias(8, 170));
      subject.cache.seal();
      EXPECT_LT(key_error(subject, 0, 170, 256), 0.05);
      subject.truncate(0, 170);
      EXPECT_TRUE(same_bits(subject.held(0).keys, prompt.keys));
      EXPECT_TRUE(same_bits(subject.held(0).values, prompt.values));
    }
  }
}

TEST(Sealing, TheMeanOfDroppedKeysDoesNotSpoilLaterOnes) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_Q4_0));
  subject.append(one(300), [](const Index& at) { return at.token >= 2 && at.i == 1 ? 500.0F : 0; });
  subject.cache.seal();
  subject.truncate(0, 2);
  subject.append(one(300));
  subject.cache.seal();
  EXPECT_LT(key_error(subject, 0, 0, 4), kErrorOfF16);
  EXPECT_LT(key_error(subject, 0, 4, 128), 0.01);
}

TEST(Sealing, KeysThatWouldOverflowAboutTheirMeanAreSealedWithoutIt) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_Q4_1, 32, KVA_CACHE_NO_ROTATION));
  subject.append(one(230), [](const Index& at) { return at.token == 9 ? -6e4F : 6e4F; });
  subject.cache.seal();
  EXPECT_LT(key_error(subject, 0, 0, 200), 1e3);
  expect_refusal([&] { subject.append(one(1), [](const Index&) { return 7e4F; }); },
                 "q4_1 needs finite values within the range of f16");
  Subject turbo(context, layer_of(KVA_FORMAT_TURBO4, 128));
  expect_refusal([&] { turbo.append(one(1), [](const Index&) { return 9e3F; }); },
                 "whose block scale fits f16");
}

TEST(Sealing, AHugeOffsetLeavesAnAverageOfTheValues) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV4, 64));
  subject.append(
      one(600), [](const Index&) { return 2000; }, [](const Index&) { return 100; });
  subject.query_bias = [](const Index&) { return 1e6F; };
  for (int attempt = 0; attempt < 8; ++attempt) {
    for (const float value : subject.answer(one(1))) ASSERT_NEAR(value, 100, 50);
  }
}

TEST(Sealing, OneLayerAtMostHoldsALongPromptExact) {
  const kva::Context context;
  const kva::Cache cache(context);
  constexpr int64_t kLayers = 6;
  constexpr int64_t kTokens = 64 * 128;
  const Array rows(KVA_FORMAT_F16, {.tokens = kTokens, .size = 64});
  for (int64_t layer = 0; layer < kLayers; ++layer)
    cache.add_layer({sizeof(kva_cache_layer), 1, 64, 64, KVA_FORMAT_Q4_0, KVA_FORMAT_KV4});
  constexpr int64_t kExactToken = 2 * 64 * 2;
  constexpr int64_t kScratch = 600 << 10;  // and the tables
  const int64_t sealed = kTokens * cache.info().token_bytes + kLayers * 132 * kExactToken;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    cache.append(kva::in_layer(layer), rows.tensor(), rows.tensor());
    EXPECT_LT(cache.info().allocated_bytes, sealed + kTokens * kExactToken + kScratch);
  }
  cache.seal();
  EXPECT_LT(cache.info().used_bytes, sealed);
  EXPECT_LT(cache.info().allocated_bytes, sealed + kScratch);
}

TEST(Sealing, ForksGoOnSharingThePagesThatTheySeal) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV4), 1);
  subject.append(one(1000));
  subject.answer(one(1000));
  subject.reorder({0, 0, 0});
  subject.cache.seal(1);
  subject.cache.seal();
  const int64_t together = subject.cache.info().used_bytes;
  subject.reorder({2});
  EXPECT_EQ(subject.cache.info().used_bytes, together);
  subject.truncate(0, 0);
  EXPECT_EQ(subject.cache.info().used_bytes, 0);
}

TEST(Sealing, AForkThatSealsASharedPageFirstChangesNoBit) {
  const kva::Context context;
  const auto keys = [&](bool fork_seals) {
    Subject subject(context, layer_of(KVA_FORMAT_Q4_0, 32, 0, 10));
    subject.append(one(300));
    const Array mask = padding_mask({130}, 1, 300);
    subject.answer(one(1), {.mask = mask.tensor()});
    subject.reorder({0, 0});
    subject.truncate(1, 256);
    subject.append(Selection::even({1}, 100));
    if (fork_seals) subject.cache.seal(1);
    subject.append(one(100));
    subject.cache.seal(0);
    return subject.held(0).keys;
  };
  EXPECT_TRUE(same_bits(keys(true), keys(false)));
}

TEST(Sealing, WhatIsReservedIsEnoughForGeneration) {
  const kva::Context context;
  Subject subject(context, layer_of(KVA_FORMAT_KV4, 128));
  subject.cache.reserve(700);
  const int64_t reserved = subject.cache.info().allocated_bytes;
  int64_t most = 0;
  for (int step = 0; step < 35; ++step) {
    subject.append(one(20));
    subject.answer(one(20));
    most = std::max(most, subject.cache.info().used_bytes);
  }
  EXPECT_LT(most, reserved);
  EXPECT_GT(most, reserved * 3 / 4);
}

TEST(Sealing, UniformFormatsAreOnlyForACache) {
  EXPECT_EQ(kva::format_named("KV3"), KVA_FORMAT_KV3);
  EXPECT_EQ(kva::row_bytes(KVA_FORMAT_KV3, 80), 2 + 30);
  expect_refusal([] { kva::tensor(nullptr, KVA_FORMAT_KV4, {.size = 32}); },
                 "kv4, which only kvattn's own cache can hold");
  const kva::Context context;
  const kva::Cache cache(context);
  cache.add_layer({sizeof(kva_cache_layer), 8, 128, 128, KVA_FORMAT_KV4, KVA_FORMAT_KV2});
  EXPECT_EQ(cache.info().token_bytes, 8 * (66 + 2 + 34));
  kva_cache_layer layer = cache.layer(0);
  EXPECT_EQ(layer.exact_tokens, 96);
  layer.exact_tokens = -2;
  expect_refusal([&] { cache.add_layer(layer); }, "exact_tokens is -2");
}

}  // namespace
}  // namespace kvattn::testing::caches
