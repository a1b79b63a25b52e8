// A result follows from the operands alone.
#include <cfenv>

#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(State, kCpu | kGpus);
KVATTN_TEST_SUITE(CpuState, kCpu);

constexpr Case kCase{.heads = 6,
                     .kv_heads = 2,
                     .keys = 1300,
                     .key_size = 64,
                     .value_size = 64,
                     .mask = Mask::causal};

TEST_P(State, NothingIsRememberedByAddress) {
  for (const Case& spec : on_every_path(kCase)) {
    const Operands operands(spec);
    for (const Array* changed : {&operands.q, &operands.k, &operands.v, &operands.mask}) {
      const Answer before = solve(context(), operands.attention);
      fill(changed->tensor(),
           [](const Index& at) { return std::sin(static_cast<float>(at.i * (at.token + 1))); });
      const Answer after = solve(context(), operands.attention);
      EXPECT_FALSE(same_bits(after, before));
      EXPECT_TRUE(same_bits(after, solve(kva::Context(options(2)), operands.attention)));
    }
  }
}

TEST_P(CpuState, ADraftTokenGetsTheSameBitsAloneOrAmongEight) {
  for (const kva_format format : kva::formats()) {
    for (const Mask mask : {Mask::none, Mask::causal}) {
      // The drafts straddle the edge of a split.
      const Operands operands({.heads = 6,
                               .kv_heads = 2,
                               .queries = 8,
                               .keys = 1027,
                               .k_format = format,
                               .v_format = format,
                               .data = mask == Mask::none ? Data::normal : Data::outlier_channels,
                               .mask = mask,
                               .window = mask == Mask::none ? KVA_WINDOW_CAUSAL : KVA_WINDOW_ALL});
      context().attend(operands.attention);
      for (int64_t query = 0; query < 8; ++query) {
        kva_attention alone = operands.attention;
        alone.q = token_range(alone.q, query, 1);
        alone.k.tokens = alone.v.tokens = 1020 + query;
        if (mask != Mask::none) alone.mask = token_range(alone.mask, query, 1);
        EXPECT_TRUE(same_bits(solve(context(), alone).output,
                              values_of(token_range(operands.output.tensor(), query, 1))))
            << kva::describe(format).name << ", query " << query;
      }
    }
  }
}

TEST_P(State, ACallersWorkspaceMayHoldAnythingAndLieAnywhere) {
  for (const Case& spec : on_every_path(kCase)) {
    const Operands operands(spec);
    const kva::Context fresh(options(2));
    DeviceCopies copies(fresh);
    const int64_t bytes = fresh.plan(copies.of(operands.attention)).workspace_bytes;
    std::vector<uint8_t> memory(bytes + 65, 0xFF);
    const kva::Buffer workspace(fresh, bytes + 65);
    fresh.copy({.handle = memory.data()}, workspace.at(), bytes + 65);
    const kva_launch launch{
        .struct_size = sizeof launch, .workspace = workspace.at(1), .workspace_bytes = bytes};
    EXPECT_TRUE(
        same_bits(solve(fresh, operands.attention, &launch), solve(context(), operands.attention)));
    EXPECT_EQ(fresh.info().workspace_bytes, 0);
    fresh.copy(workspace.at(), {.handle = memory.data()}, bytes + 65);
    EXPECT_EQ(memory[0], 0xFF);
    EXPECT_THAT(std::vector(memory.end() - 64, memory.end()), Each(0xFF));
  }
}

// Rows and keys are both taken some at a time, and what is left over must not read stale scratch.
TEST_P(CpuState, NoCountOfRowsOrKeysLetsTheWorkspaceShow) {
  const kva::Context one(options(1));
  for (const kva_format format : kva::formats()) {
    for (const int64_t keys : {3, 11, 19, 27}) {
      const Operands operands(
          {.heads = 1, .queries = 35, .keys = keys, .k_format = format, .v_format = format});
      for (int64_t rows = 1; rows <= 35; ++rows) {
        kva_attention attention = operands.attention;
        attention.q = token_range(attention.q, 0, rows);
        attention.output = token_range(attention.output, 0, rows);
        const auto answer_over = [&](uint8_t contents) {
          std::vector<uint8_t> memory(one.plan(attention).workspace_bytes, contents);
          const kva_launch launch{.struct_size = sizeof launch,
                                  .workspace = {.handle = memory.data()},
                                  .workspace_bytes = std::ssize(memory)};
          return solve(one, attention, &launch);
        };
        // 0x7B repeated is a huge number in f16 and f32, and 0xFF is NaN.
        for (const uint8_t contents : {0x7B, 0xFF}) {
          EXPECT_TRUE(same_bits(answer_over(contents), answer_over(0)))
              << kva::describe(format).name << ", " << rows << " rows, " << keys << " keys";
        }
      }
    }
  }
}

TEST_P(CpuState, TheCallersRoundingModeIsNeitherUsedNorChanged) {
  for (const Case& spec : on_every_path(kCase)) {
    const Operands operands(spec);
    const Answer expected = solve(context(), operands.attention);
    std::fesetround(FE_UPWARD);
    const Answer answer = solve(context(), operands.attention);
    const volatile float tiny = 1e-40F;
    const volatile float sum = 1 + tiny;  // above 1 only if rounded up, and subnormals are kept
    std::fesetround(FE_TONEAREST);
    EXPECT_TRUE(same_bits(answer, expected));
    EXPECT_GT(sum, 1);
  }
}

}  // namespace
}  // namespace kvattn::testing
