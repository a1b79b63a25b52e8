// Batches whose sequences have different numbers of queries, as serving engines make them.
#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Ragged, kCpu | kGpus | kReference);

// One token, a prompt, none, and a few, with spare tokens on both sides.
const std::vector<int64_t> kStarts{2, 3, 26, 26, 29};
constexpr int64_t kSequences = 4;
constexpr int64_t kTokens = 31;

Case mixed_batch() {
  return {.batches = kSequences,
          .heads = 6,
          .kv_heads = 2,
          .queries = kTokens,
          .keys = 320,
          .key_size = 32,
          .value_size = 32,
          .k_format = KVA_FORMAT_Q8_0,
          .v_format = KVA_FORMAT_F16};
}

// Takes the queries of the first batch as those of all sequences.
kva_attention packed(kva_attention attention) {
  for (kva_tensor* tensor : {&attention.q, &attention.output, &attention.logit_offsets})
    tensor->batches = std::min<int64_t>(tensor->batches, 1);
  attention.query_starts = kva::indices(kStarts.data(), kSequences + 1);
  return attention;
}

// One sequence of a packed call, as a call of its own.
kva_attention alone(kva_attention attention, int64_t batch) {
  for (kva_tensor* tensor : {&attention.q, &attention.output, &attention.logit_offsets}) {
    if (tensor->format != 0)
      *tensor = token_range(*tensor, kStarts[batch], kStarts[batch + 1] - kStarts[batch]);
  }
  for (kva_tensor* tensor : {&attention.k, &attention.v, &attention.mask}) {
    if (tensor->format == 0 || (tensor != &attention.mask && attention.block_table.count != 0))
      continue;
    tensor->data.offset += offset_of(*tensor, {.batch = batch});
    tensor->batches = 1;
  }
  for (kva_indices* indices : {&attention.key_lengths, &attention.query_positions,
                               &attention.key_positions, &attention.block_table}) {
    indices->count /= kSequences;
    indices->data.offset += batch * indices->count * (indices->type == KVA_INDEX_I32 ? 4 : 8);
  }
  attention.query_starts = {};
  attention.max_queries = 0;
  return attention;
}

Answer tokens_of(const Answer& whole, int64_t begin, int64_t end) {
  Answer part{.size = whole.size};
  for (int64_t row = 0; row < std::ssize(whole.log_sum_exp); ++row) {
    if (row % kTokens < begin || row % kTokens >= end) continue;
    part.log_sum_exp.push_back(whole.log_sum_exp[row]);
    std::copy_n(&whole.output[row * whole.size], whole.size, std::back_inserter(part.output));
  }
  return part;
}

void expect_the_answers_of_separate_calls(const kva::Context& context, const kva_attention& call) {
  const Answer whole = solve(context, call);
  for (const int64_t batch : {0, 1, 3}) {
    const Answer part = tokens_of(whole, kStarts[batch], kStarts[batch + 1]);
    const Errors errors = compare(part, solve(reference(), alone(call, batch)));
    EXPECT_LE(errors.share_of(error_bound(call, Data::normal)), 1) << "sequence " << batch;
    if (!is_gpu(context.info().backend)) {
      EXPECT_TRUE(same_bits(part, solve(context, alone(call, batch)))) << "sequence " << batch;
    }
  }
  EXPECT_THAT(tokens_of(whole, 0, kStarts.front()).output, Each(::testing::IsNan()));
  EXPECT_THAT(tokens_of(whole, kStarts.back(), kTokens).output, Each(::testing::IsNan()));
}

TEST_P(Ragged, EachSequenceOfAPagedCacheGetsItsOwnAnswer) {
  Case spec = mixed_batch();
  spec.window = KVA_WINDOW_CAUSAL;
  const Operands operands(spec);
  kva_attention call = packed(operands.attention);
  constexpr int64_t kPageTokens = 16;
  const int64_t pages = kSequences * spec.keys / kPageTokens;
  for (kva_tensor* pool : {&call.k, &call.v}) {
    pool->batches = pages;
    pool->tokens = kPageTokens;
    pool->batch_stride = kPageTokens * pool->token_stride;
  }
  std::vector<int32_t> table(pages);
  for (int64_t i = 0; i < pages; ++i) table[i] = static_cast<int32_t>(i * 7 % pages);
  const std::vector<int32_t> lengths{311, 150, 40, 2};
  call.block_table = kva::indices(table.data(), pages);
  call.key_lengths = kva::indices(lengths.data(), kSequences);
  for (const int64_t bound : {0, 23}) {
    call.max_queries = bound;
    expect_the_answers_of_separate_calls(context(), call);
  }
}

TEST_P(Ragged, MasksAndPositionsCountFromASequencesFirstQuery) {
  Case spec = mixed_batch();
  spec.mask = Mask::ragged;
  spec.window = KVA_WINDOW_SLIDING;
  spec.window_left = 150;
  spec.window_right = 3;
  spec.sinks = spec.logit_offsets = spec.positions = true;
  const Operands operands(spec);
  expect_the_answers_of_separate_calls(context(), packed(operands.attention));
}

TEST_P(Ragged, BadStartsAreRefusedAndNothingIsWritten) {
  const Operands operands(mixed_batch());
  kva_attention call = packed(operands.attention);
  call.max_queries = 23;
  for (const auto& [starts, message] : std::vector<std::pair<std::vector<int32_t>, std::string>>{
           {{-1, 3, 4, 5, 6}, "query_starts[0] is -1, but must be from 0 to 31"},
           {{0, 3, 2, 5, 6}, "query_starts[2] is 2, but must be from 3 to 26"},
           {{0, 1, 25, 26, 27}, "query_starts[2] is 25, but must be from 1 to 24"},
           {{0, 10, 20, 30, 32}, "query_starts[4] is 32, but must be from 30 to 31"}}) {
    call.query_starts = kva::indices(starts.data(), kSequences + 1);
    expect_refusal([&] { attend(context(), call); }, message);
    EXPECT_THAT(values_of(call.output), Each(0));
  }
  call.query_starts = {};
  expect_refusal([&] { attend(context(), call); }, "max_queries is 23, but it applies only");
  call = operands.attention;
  call.query_starts = kva::indices(kStarts.data(), kSequences + 1);
  expect_refusal([&] { attend(context(), call); }, "q has 4 batches, but a ragged batch");
}

}  // namespace
}  // namespace kvattn::testing
