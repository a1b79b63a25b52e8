// Each allocation fails in turn: a status comes back, and nothing is lost.
#include <map>

#include "cache_subject.h"
#include "failing_new.h"
#include "support.h"

namespace kvattn::testing::caches {
namespace {

KVATTN_TEST_SUITE(OutOfMemory, kCpu);

// `set_up` gives a fresh state for each attempt, so that none finds room that an earlier one made.
// Returns how many were refused.
template <class SetUp, class Call, class Check>
int starve(SetUp set_up, Call call, Check check) {
  int refusals = 0;
  for (const bool is_lasting : {false, true}) {
    for (int64_t number = 0; number == 0 || Shortage::has_struck(); ++number) {
      SCOPED_TRACE("allocation " + std::to_string(number));
      auto state = set_up();
      const kva_status status = [&] {
        const Shortage shortage(number, is_lasting);
        return call(state);
      }();
      if (status != KVA_OK) {
        ++refusals;
        EXPECT_TRUE(Shortage::has_struck());
        EXPECT_EQ(status, KVA_OUT_OF_MEMORY) << kva_last_error();
      }
      check(state, status == KVA_OK);
    }
  }
  return refusals;
}

TEST_P(OutOfMemory, CreatingLeavesNoHandle) {
  const auto chosen = options(2);
  EXPECT_GT(starve([]() -> kva_context* { return nullptr; },
                   [&](kva_context*& made) { return kva_context_create(&chosen, &made); },
                   [](kva_context* made, bool is_done) {
                     EXPECT_EQ(made != nullptr, is_done);
                     kva_context_destroy(made);
                   }),
            0);
  EXPECT_GT(
      starve([]() -> kva_cache* { return nullptr; },
             [&](kva_cache*& made) { return kva_cache_create(context().get(), nullptr, &made); },
             [](kva_cache* made, bool is_done) {
               EXPECT_EQ(made != nullptr, is_done);
               kva_cache_destroy(made);
             }),
      0);
}

TEST_P(OutOfMemory, AttentionWritesNothingAndWorksNextTime) {
  for (const Case& spec : on_every_path({.keys = 300, .key_size = 32, .value_size = 32})) {
    const Operands operands(spec);
    const kva_tensor output = operands.output.tensor();
    const Answer expected = solve(context(), operands.attention);
    const auto set_up = [&] {
      fill_with(output, 7);
      return kva::Context(options(3));
    };
    const auto attend = [&](const kva::Context& own) {
      return kva_attend(own.get(), &operands.attention, nullptr);
    };
    const auto check = [&](const kva::Context& own, bool is_done) {
      const std::vector<float> untouched(expected.output.size(), 7);
      EXPECT_TRUE(same_bits(values_of(output), is_done ? expected.output : untouched));
      EXPECT_TRUE(same_bits(solve(own, operands.attention), expected));
    };
    EXPECT_GT(starve(set_up, attend, check), 0);
  }
}

// A plain layer and a quantized ring, in which two sequences share a page and a third is empty.
struct Filled {
  Filled(const kva_context_options& options, const Array& rows, int64_t tokens)
      : context(options), cache(context, {sizeof(kva_cache_options), 3}) {
    cache.add_layer(kLayers[0]);
    cache.add_layer(kLayers[1]);
    const kva_tensor first = Selection::even({0}, 0).part(token_range(rows.tensor(), 0, tokens), 0);
    for (const int64_t layer : {0, 1}) cache.append(kva::in_layer(layer), first, first);
    cache.copy(0, 1);
  }

  // All that a caller can see. A call that has failed may have sealed what the next one would.
  // A copy answers, since a cache takes note of queries.
  [[nodiscard]] std::vector<float> contents(const Array& rows) const {
    cache.seal();
    const Bytes bytes = saved(cache);
    const kva::Cache copy(context, kva::buffer_stream(bytes.data(), std::ssize(bytes)), nullptr);
    const kva_cache_info info = cache.info();
    std::vector<float> seen{static_cast<float>(info.layers)};
    kva_tensor q = token_range(rows.tensor(), 0, 1);
    q.batches = info.sequences;
    q.batch_stride = 0;
    const Array output(KVA_FORMAT_F32, shape_of(q));
    for (int64_t layer = 0; layer < info.layers; ++layer) {
      copy.attend(kva::in_layer(layer), kva::attention(q, {}, {}, output.tensor()));
      std::ranges::copy(values_of(output.tensor()), std::back_inserter(seen));
      for (int64_t i = 0; i < info.sequences; ++i) seen.push_back(cache.length(layer, i));
    }
    return seen;
  }

  static constexpr std::array<kva_cache_layer, 2> kLayers{
      {{sizeof(kva_cache_layer), 1, 32, 32, KVA_FORMAT_F32, KVA_FORMAT_F16},
       {sizeof(kva_cache_layer), 1, 32, 32, KVA_FORMAT_KV4, KVA_FORMAT_TURBO3, 20}}};

  kva::Context context;
  kva::Cache cache;
};

TEST_P(OutOfMemory, ACacheStillHoldsWhatItHeld) {
  const Array rows(KVA_FORMAT_F32, {3, 1, 300, 32});
  fill(rows.tensor(), [](const Index& at) { return std::sin(at.batch + at.token * at.i + 1.0F); });
  const Array output(KVA_FORMAT_F32, {3, 1, 12, 32});
  const kva_tensor all = rows.tensor();
  kva_attention capped = kva::attention(token_range(all, 0, 12), {}, {}, output.tensor());
  capped.softcap = 5;
  const kva_cache_batch plain = kva::in_layer(0);
  const kva_cache_batch ring = kva::in_layer(1);
  const Numbers order{1, -1, 0, 0};
  const kva_indices sources = indices_of(order);
  const Bytes bytes = saved(Filled(options(1), rows, 230).cache, 0);
  const kva_stream stream = kva::buffer_stream(bytes.data(), std::ssize(bytes));

  const std::map<std::string, std::function<kva_status(kva_cache*)>> calls{
      {"add_layer",
       [&](kva_cache* c) { return kva_cache_add_layer(c, Filled::kLayers.data(), nullptr); }},
      {"reserve", [&](kva_cache* c) { return kva_cache_reserve(c, 1000); }},
      {"append", [&](kva_cache* c) { return kva_cache_append(c, &plain, &all, &all, nullptr); }},
      {"append to a ring",
       [&](kva_cache* c) { return kva_cache_append(c, &ring, &all, &all, nullptr); }},
      {"attend", [&](kva_cache* c) { return kva_cache_attend(c, &ring, &capped, nullptr); }},
      {"restore", [&](kva_cache* c) { return kva_cache_restore(c, 2, &stream, nullptr); }},
      {"copy", [&](kva_cache* c) { return kva_cache_copy(c, 0, 2); }},
      {"reorder", [&](kva_cache* c) { return kva_cache_reorder(c, &sources); }}};
  for (const auto& named : calls) {
    SCOPED_TRACE(named.first);
    int refusals = 0;
    for (const int64_t tokens : {0, 230}) {
      const auto set_up = [&] { return Filled(options(1), rows, tokens); };
      const auto call = [&](const Filled& state) { return named.second(state.cache.get()); };
      const Filled undisturbed = set_up();
      const std::vector<float> before = undisturbed.contents(rows);
      ASSERT_EQ(call(undisturbed), KVA_OK) << kva_last_error();
      const std::vector<float> after = undisturbed.contents(rows);
      refusals += starve(set_up, call, [&](const Filled& state, bool is_done) {
        if (!is_done) {
          EXPECT_TRUE(same_bits(state.contents(rows), before));
          EXPECT_EQ(call(state), KVA_OK);
        }
        EXPECT_TRUE(same_bits(state.contents(rows), after));
        EXPECT_EQ(state.cache.info().used_bytes, undisturbed.cache.info().used_bytes);
      });
    }
    EXPECT_GT(refusals, 0);
  }
}

}  // namespace
}  // namespace kvattn::testing::caches
