#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Merge, kCpu | kGpus);

// Attends to shards of the keys one by one, and merges the results into the first.
Answer solve_in_shards(const kva::Context& context, const kva_attention& whole,
                       const std::vector<int64_t>& edges) {
  std::vector<Array> memory;
  std::vector<kva_tensor> outputs;
  std::vector<kva_tensor> log_sum_exps;
  const int64_t first_query = whole.k.tokens - whole.q.tokens;
  for (size_t i = 0; i + 1 < edges.size(); ++i) {
    kva_attention shard = whole;
    shard.k = token_range(whole.k, edges[i], edges[i + 1] - edges[i]);
    shard.v = token_range(whole.v, edges[i], edges[i + 1] - edges[i]);
    shard.query_positions = kva::indices(&first_query, 1);
    shard.key_positions = kva::indices(&edges[i], 1);
    shard.sinks = {};
    shard.output =
        outputs.emplace_back(memory.emplace_back(KVA_FORMAT_F32, shape_of(whole.output)).tensor());
    shard.log_sum_exp = log_sum_exps.emplace_back(
        memory.emplace_back(KVA_FORMAT_F32, kva::Shape{1, whole.q.heads, whole.q.tokens}).tensor());
    attend(context, shard);
  }
  merge(context, {sizeof(kva_partials), std::ssize(outputs), outputs.data(), log_sum_exps.data(),
                  whole.sinks, outputs[0], log_sum_exps[0]});
  return {values_of(outputs[0]), values_of(log_sum_exps[0])};
}

TEST_P(Merge, ShardsJoinIntoTheWhole) {
  for (const Case& spec : on_every_path({.keys = 900,
                          .key_size = 32,
                          .value_size = 64,
                          .window = KVA_WINDOW_CAUSAL,
                          .alibi_max_bias = 8,
                          .sinks = true})) {
    Operands operands(spec);
    for (const kva_precision precision : {KVA_PRECISION_DEFAULT, KVA_PRECISION_EXACT}) {
      operands.attention.precision = precision;
      const Errors errors =
          compare(solve_in_shards(context(), operands.attention, {0, 0, 700, 895, 900}),
                  solve(reference(), operands.attention));
      EXPECT_LE(errors.share_of(error_bound(operands.attention, spec.data)), 1) << describe(spec);
    }
  }
}

TEST_P(Merge, ShardsThatSeeNothingGiveZerosAndMinusInfinity) {
  for (const Case& spec : on_every_path({.keys = 100, .mask = Mask::causal})) {
    const Operands operands(spec);
    fill_with(operands.mask.tensor(), -INFINITY);
    const Answer answer = solve_in_shards(context(), operands.attention, {0, 50, 100});
    EXPECT_THAT(answer.output, Each(0));
    EXPECT_THAT(answer.log_sum_exp, Each(-INFINITY));
  }
}

}  // namespace
}  // namespace kvattn::testing
