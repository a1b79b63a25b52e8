// Bad input gets a status and a message that names the cause, and nothing is written.
#include "support.h"

namespace kvattn::testing {
namespace {

void expect_status(kva_status status, const char* message,
                   kva_status expected = KVA_INVALID_ARGUMENT) {
  EXPECT_EQ(status, expected) << message;
  EXPECT_THAT(kva_last_error(), HasSubstr(message));
}

class BadInput : public ::testing::Test {
 protected:
  BadInput() { fill_with(operands.output.tensor(), 7); }
  ~BadInput() override { EXPECT_THAT(values_of(operands.output.tensor()), Each(7)); }

  // Tries the call as the test has spoilt it, then mends it.
  void refused(const char* message, kva_status status = KVA_INVALID_ARGUMENT) {
    expect_status(kva_attend(context.get(), &call, &launch), message, status);
    call = operands.attention;
    launch = kva::make<kva_launch>();
  }

  kva::Context context;
  Operands operands{{.batches = 2,
                     .kv_heads = 2,
                     .queries = 3,
                     .keys = 16,
                     .key_size = 64,
                     .value_size = 64,
                     .k_format = KVA_FORMAT_Q4_0,
                     .mask = Mask::causal}};
  kva_attention call = operands.attention;
  kva_launch launch = kva::make<kva_launch>();
};

TEST_F(BadInput, AMaskInBlocksEvenWithNoQueries) {
  call.q.tokens = call.output.tokens = 0;
  call.mask = call.k;
  refused("mask");
}

TEST_F(BadInput, NullPointers) {
  expect_status(kva_attend(nullptr, &call, nullptr), "context is null");
  expect_status(kva_attend(context.get(), nullptr, nullptr), "attention is null");
  expect_status(kva_plan_attention(context.get(), &call, nullptr), "plan is null");
  expect_status(kva_merge(context.get(), nullptr, nullptr), "partials is null");
  expect_status(kva_encode(context.get(), nullptr, &call.k, nullptr), "values is null");
  expect_status(kva_decode(context.get(), nullptr, &call.q, nullptr), "cache is null");
  expect_status(kva_context_create(nullptr, nullptr), "context is null");
  expect_status(kva_format_from_name(nullptr, nullptr), "name is null");
  expect_status(kva_format_describe(KVA_FORMAT_F16, nullptr), "info is null");
  kva_context_destroy(nullptr);
  for (kva_tensor* tensor : {&call.q, &call.k, &call.v, &call.output, &call.mask}) {
    tensor->data.handle = nullptr;
    refused("its handle is null");
  }
}

TEST_F(BadInput, ImpossibleShapes) {
  call.k.size = 80;
  refused("k has size 80, but q4_0 stores blocks of 32; pad it to 96 or use f16");
  call.k.size = 32;
  refused("k has head size 32, but q has 64");
  call.k.heads = 3;
  refused("k has 3 heads, which must divide q's 4");
  call.v.heads = 0;
  refused("v has 0 heads");
  call.k.batches = 1;
  refused("k has 1 batches, but q has 2");
  call.v.tokens = 15;
  refused("v has shape (batches 2, heads 2, tokens 15, size 64), but must have");
  call.q.tokens = -1;
  refused("extents cannot be negative");
  call.output.size = 32;
  refused("output has shape");
  call.mask.size = 15;
  refused("mask has 15 columns, but there are 16 keys");
  call.mask.tokens = 2;
  refused("mask has 2 rows, but there are 3 queries");
  call.sinks = call.q;
  refused("sinks has shape");
  call.v.size = 2048;
  refused("v has head size 2048; the limit is 1024", KVA_UNSUPPORTED);
}

TEST_F(BadInput, OutputsThatOverlap) {
  call.output.token_stride = 0;
  refused("output has token_stride 0, so its rows overlap");
  call.q.data = call.output.data;
  refused("output overlaps q");
  call.key_lengths = kva::indices(static_cast<int32_t*>(call.output.data.handle) + 70, 2);
  refused("output overlaps key_lengths");
  const Array roomy(KVA_FORMAT_Q4_0, {2, 2, 1000, 64});
  call.k = token_range(roomy.tensor(), 0, 16);  // so that each sequence ends in a gap
  call.output.data.handle = row_of(call.k, {.token = 1});
  refused("output overlaps k");
  launch.workspace = call.k.data;
  launch.workspace_bytes = context.plan(call).workspace_bytes;
  refused("workspace overlaps");
}

TEST_F(BadInput, ACallbackThatCallsIntoItsOwnContext) {
  launch.cancelled_user = this;
  launch.cancelled = [](void* test) -> int32_t {
    const auto& self = *static_cast<decltype(this)>(test);
    expect_status(kva_attend(self.context.get(), &self.call, nullptr), "already within a call");
    return 1;
  };
  refused("cancelled", KVA_CANCELLED);
}

TEST_F(BadInput, LaunchFlagsThatDoNotApply) {
  launch.flags = KVA_LAUNCH_REQUIRE_FINITE;
  refused("applies only to kva_encode");
  launch.flags = 2;
  refused("launch has flags 2", KVA_UNSUPPORTED);
}

TEST_F(BadInput, UnknownFormatsAndOptions) {
  call.v.format = 99;
  refused("v has unknown format 99", KVA_UNSUPPORTED);
  call.q.format = KVA_FORMAT_Q8_0;
  refused("q has format q8_0, but must be f32, f16 or bf16");
  call.k.data.memory = 5;
  refused("k has memory kind 5", KVA_UNSUPPORTED);
  call.scale = NAN;
  refused("scale is nan");
  call.precision = 2;
  refused("precision is 2", KVA_UNSUPPORTED);
  call.window = 3;
  refused("window is 3", KVA_UNSUPPORTED);
  call.window_left = 5;
  refused("apply only to KVA_WINDOW_SLIDING");
  launch.queue = &call;
  refused("this backend has no queues");
  kva_format format = 0;
  expect_status(kva_format_from_name("q3_k", &format),
                "the format is 'q3_k' (did you mean q8_0?); choose from f32, f16");
  EXPECT_THROW(kva::format_named("q3_k"), kva::Error);
}

TEST_F(BadInput, OverflowingSizes) {
  call.k.tokens = call.v.tokens = INT64_MAX;
  refused("k overflows");
  call.v.token_stride = INT64_MIN;
  refused("v overflows");
  call.q.batches = int64_t{1} << 58;
  refused("q overflows");
  call.mask.data.offset = INT64_MAX;
  refused("mask has offset");
  const std::array<int64_t, 2> positions{0, INT64_MAX};
  call.query_positions = kva::indices(positions.data(), 2);
  refused("query_positions[1] is 9223372036854775807");
}

TEST_F(BadInput, AShortWorkspace) {
  std::vector<uint8_t> memory(context.plan(call).workspace_bytes - 1, 9);
  launch.workspace.handle = memory.data();
  launch.workspace_bytes = std::ssize(memory);
  refused(("but this call needs " + std::to_string(memory.size() + 1)).c_str(),
          KVA_WORKSPACE_TOO_SMALL);
  EXPECT_THAT(memory, Each(9));
  launch.workspace_bytes = 100;
  refused("the workspace's handle is null");
}

TEST_F(BadInput, LengthsAndPagesOutOfRange) {
  const std::array<int32_t, 2> lengths{16, 33};
  const std::array<int32_t, 4> table{0, 1, 1, 2};
  call.key_lengths = kva::indices(lengths.data(), 1);
  refused("key_lengths has 1 entries, but there are 2 sequences");
  call.key_lengths = kva::indices(lengths.data(), 2);
  refused("key_lengths[1] is 33");

  operands.attention.mask = call.mask = {};
  call.block_table = kva::indices(table.data(), 4);
  call.key_lengths = kva::indices(lengths.data(), 2);
  refused("key_lengths[1] is 33, but must be from 0 to the 32 keys that block_table spans");
  call.block_table = kva::indices(table.data(), 4);
  refused("block_table names page 2 for key 16 of sequence 1, but k has 2 pages");
}

TEST_F(BadInput, StructsOfOtherVersions) {
  call.struct_size = 0;
  refused("attention has struct_size 0");
  struct {
    kva_attention known;
    int64_t later;
  } newer{call, 0};
  newer.known.struct_size = sizeof newer;
  auto plan = kva::make<kva_plan>();
  EXPECT_EQ(kva_plan_attention(context.get(), &newer.known, &plan), KVA_OK);
  newer.later = 1;
  expect_status(kva_attend(context.get(), &newer.known, nullptr), "does not know", KVA_UNSUPPORTED);
}

TEST_F(BadInput, ContextOptions) {
  kva_context* created = nullptr;
  const auto create = [&](kva_context_options options) {
    options.struct_size = sizeof options;
    return kva_context_create(&options, &created);
  };
  expect_status(create({.backend = 77}), "backend is 77", KVA_UNSUPPORTED);
  expect_status(create({.variant = "mmx"}), "variant is 'mmx'; choose from");
  expect_status(create({.threads = -1}), "threads is -1");
  expect_status(create({.device = 1}), "device is 1");
  EXPECT_EQ(created, nullptr);
}

TEST_F(BadInput, ValuesThatABlockCannotHold) {
  const Array values(KVA_FORMAT_F32, shape_of(call.k));
  const kva_tensor from = values.tensor();
  const std::vector<float> before = values_of(call.k);
  for (const float bad : {NAN, INFINITY, 1e9F}) {
    fill(from,
         [&](const Index& at) { return at.batch == 1 && at.token == 15 && at.i == 40 ? bad : 1; });
    expect_status(kva_encode(context.get(), &from, &call.k, nullptr),
                  "at batch 1, head 0, token 15, index 40");
  }
  EXPECT_TRUE(same_bits(values_of(call.k), before));
  expect_status(kva_rotate(context.get(), KVA_ROTATE_TURBO, &from, &from, nullptr), "runs of 128");
}

TEST_F(BadInput, PartsThatDoNotFit) {
  kva_partials partials{sizeof partials, 0, &call.q, &call.q, {}, call.output, {}};
  expect_status(kva_merge(context.get(), &partials, nullptr), "count is 0");
  partials.count = 1;
  expect_status(kva_merge(context.get(), &partials, nullptr), "an entry of log_sum_exps has shape");
}

}  // namespace
}  // namespace kvattn::testing
