// The Vulkan backend on a device of its own: choosing it, its memory, and what may go wrong.
#include <unistd.h>

#include <bit>
#include <filesystem>
#include <fstream>
#include <thread>

#include "fixture.h"
#include "harness/workload.h"

namespace kvattn::testing {
namespace {

namespace fs = std::filesystem;

TEST(VulkanHost, ASoftwareDriverIsUsedOnlyWhenAskedFor) {
  ASSERT_NE(kva::devices(KVA_BACKEND_VULKAN).at(0).is_software, 0);
  for (const kva_target_info& target : kva::targets()) {
    if (target.backend != KVA_BACKEND_VULKAN) continue;
    EXPECT_NE(target.unavailable, nullptr);
  }
  kva_context_options options = vulkan_options();
  EXPECT_STREQ(kva::Context(options).info().variant, "tiled");
  options.allow_software = 0;
  expect_refusal([&] { kva::Context{options}; }, "is a software driver", KVA_UNSUPPORTED);
  options.device = 7;
  expect_refusal([&] { kva::Context{options}; }, "device is 7, but vulkan has 1");
  expect_refusal([] { kva::Context{vulkan_options("mma")}; }, "choose from coopmat, dot, tiled");
}

TEST(VulkanHost, APromptOf131072TokensAllocatesOnlyInItsFirstStep) {
  constexpr int64_t kKeys = 131072;
  const Workload workload({.heads = 32,
                           .kv_heads = 8,
                           .queries = 16,
                           .keys = kKeys,
                           .k_format = KVA_FORMAT_Q8_0,
                           .v_format = KVA_FORMAT_Q8_0,
                           .window = KVA_WINDOW_CAUSAL});
  const kva_attention& whole = workload.calls().front();
  ASSERT_GT(whole.k.batch_stride, 128 << 20);  // lavapipe's maxStorageBufferRange
  const kva::Context context(vulkan_options());
  DeviceCopies copies(context);
  kva_attention step = copies.of(whole);
  std::optional<int> allocations;
  for (int64_t keys = 512; keys <= kKeys; keys += 512) {
    step.k.tokens = step.v.tokens = keys;
    // A software driver would take hours over every query, so most are only prepared.
    if (std::has_single_bit<uint64_t>(keys)) context.attend(step);
    for (const int64_t queries : {512, 2048}) {
      kva_attention larger = step;
      larger.q = larger.output = kva::tensor(nullptr, KVA_FORMAT_F32, {1, 32, queries, 128});
      context.prepare(larger);
    }
    ASSERT_EQ(kvattn_shim.allocations, allocations.value_or(kvattn_shim.allocations)) << keys;
    allocations = kvattn_shim.allocations;
  }
  EXPECT_LE(context.info().workspace_bytes, 16 << 20);
  copies.fetch(whole.output);
  EXPECT_LE(workload.sampled_error(whole.output), workload.error_bound());
}

TEST(VulkanHost, ALongCallIsCutIntoSubmissions) {
  const kva::Context context(vulkan_options());
  Case spec = kPrefill;
  spec.keys = 40000;
  const Operands operands(spec, Operands::Contents::zero_cache);
  DeviceCopies copies(context);
  const kva_attention attention = copies.of(operands.attention);
  context.prepare(attention);
  const int before = kvattn_shim.submissions;
  context.attend(attention);
  EXPECT_GT(kvattn_shim.submissions, before + 1);
}

TEST(VulkanHost, MoreItemsThanShadersCanCountAreRefused) {
  const kva::Context context(vulkan_options());
  const auto plan = [&](int64_t batches) {
    const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F32, {batches, 1 << 10, 1, 32});
    const kva_tensor cache = kva::tensor(nullptr, KVA_FORMAT_F16, {batches, 1 << 10, 1, 32});
    static_cast<void>(context.plan(kva::attention(rows, cache, cache, rows)));
  };
  plan(1 << 20);
  expect_refusal([&] { plan((1 << 20) + 1); }, "the limit is 2^30", KVA_UNSUPPORTED);
}

TEST(VulkanHost, ImportedMemoryIsReadAndWrittenInPlace) {
  const kva::Context context(vulkan_options());
  const Operands operands(kPrefill);
  kva_attention attention = operands.attention;
  std::list<kva::Buffer> imports;
  for (kva_tensor* tensor : {&attention.q, &attention.k, &attention.v, &attention.output})
    tensor->data = imports.emplace_back(context, tensor->data.handle, tensor->batch_stride).at();
  for (const float value : {2.0F, -3.0F}) {
    fill_with(operands.v.tensor(), value);
    context.attend(attention);
    context.synchronize();
    EXPECT_THAT(values_of(operands.output.tensor()), Each(FloatNear(value, 1e-5)));
  }
  std::array<std::byte, 200> memory{};
  const kva::Buffer middle(context, &memory[50], 100);
  for (const int offset : {-1, 1})
    expect_refusal([&] { context.copy(attention.q.data, middle.at(offset), 100); },
                   "to runs from byte");
  expect_refusal([&] { kva::Buffer(context, nullptr, 8); }, "host is null");
  expect_refusal([&] { kva::Buffer(context, &attention, 0); }, "bytes is 0");
  expect_refusal([&] { kva::Buffer(context, &attention, int64_t{1} << 62); }, "imports at most",
                 KVA_UNSUPPORTED);
}

TEST(VulkanHost, ThreadsMayShareADevice) {
  std::array<std::jthread, 3> threads;
  const Operands operands(kDecode);
  const Answer expected = solve(kva::Context(vulkan_options()), operands.attention);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const kva::Context context(vulkan_options());
      for (int turn = 0; turn < 5; ++turn)
        EXPECT_TRUE(same_bits(solve(context, operands.attention), expected));
    });
  }
  for (std::jthread& thread : threads) thread.join();
}

// ---- Failures ----

class VulkanFailure : public ::testing::Test {
  void TearDown() override {
    kvattn_shim.allocation_result = kvattn_shim.submission_result = kvattn_shim.wait_result =
        VK_SUCCESS;
    EXPECT_EQ(kvattn_shim.live_allocations, live_allocations_);
  }

  int live_allocations_ = kvattn_shim.live_allocations;
};

TEST_F(VulkanFailure, ExhaustedMemoryIsAStatusAndTheContextCarriesOn) {
  kvattn_shim.allocation_result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  expect_refusal([] { kva::Context{vulkan_options()}; }, "open a device", KVA_OUT_OF_MEMORY);
  kvattn_shim.allocation_result = VK_SUCCESS;

  const kva::Context context(vulkan_options());
  const Operands operands(kDecode);
  DeviceCopies copies(context);
  const kva_attention attention = copies.of(operands.attention);
  kvattn_shim.allocation_result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  expect_refusal([&] { kva::Buffer(context, 64); }, "no memory", KVA_OUT_OF_MEMORY);
  expect_refusal([&] { context.attend(attention); }, "no memory", KVA_OUT_OF_MEMORY);
  kvattn_shim.allocation_result = VK_SUCCESS;
  expect_right(context, kDecode);
  EXPECT_EQ(context.info().disabled_kernels, 0);
}

TEST_F(VulkanFailure, ALostDeviceIsAStatusAndANewContextWorks) {
  for (VkResult* result : {&kvattn_shim.submission_result, &kvattn_shim.wait_result}) {
    const kva::Context context(vulkan_options());
    const Operands operands(kDecode);
    DeviceCopies copies(context);
    const kva_attention attention = copies.of(operands.attention);
    context.prepare(attention);
    *result = VK_ERROR_DEVICE_LOST;
    const auto run = [&] {
      context.attend(attention);
      context.synchronize();
    };
    expect_refusal(run, "DeviceLost", KVA_DEVICE_ERROR);
    *result = VK_SUCCESS;
    expect_refusal(run, "needs a new context", KVA_DEVICE_ERROR);
    expect_right(kva::Context(vulkan_options()), kDecode);
  }
}

TEST_F(VulkanFailure, AKernelThatAnswersWronglyOrDoesNotBuildGivesWayToTheNext) {
  for (const auto& [spec, failures] : {std::pair{kPrefill, &kvattn_shim.pipelines_to_spoil},
                                       {kDecode, &kvattn_shim.pipelines_to_spoil},
                                       {kPrefill, &kvattn_shim.pipelines_to_refuse}}) {
    const kva::Context context(vulkan_options("dot"));
    *failures = 1;
    ::testing::internal::CaptureStderr();
    expect_right(context, spec);
    EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("is disabled"));
    EXPECT_EQ(context.info().disabled_kernels, 1);
    DeviceCopies copies(context);
    EXPECT_THAT(context.plan(copies.of(Operands(spec).attention)).kernel,
                ::testing::ContainsRegex("prefill.* K=[a-z0-9_]*:f32"));
  }
}

TEST_F(VulkanFailure, WithNoSoundKernelACallIsRefused) {
  const kva::Context context(vulkan_options("tiled"));
  kvattn_shim.pipelines_to_spoil = 1;
  ::testing::internal::CaptureStderr();
  expect_refusal([&] { expect_right(context, kPrefill); }, "has passed its check", KVA_UNSUPPORTED);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("is disabled"));
}

// ---- The pipeline cache ----

class VulkanCache : public ::testing::Test {
 protected:
  // Returns how many pipelines were built from kept data.
  static int run() {
    const int before = kvattn_shim.filled_caches;
    expect_right(kva::Context(vulkan_options()), kDecode);
    return kvattn_shim.filled_caches - before;
  }

  const fs::path root_ = fs::path(::testing::TempDir()) / ("kvattn-" + std::to_string(getpid()));

 private:
  void SetUp() override { setenv("KVATTN_CACHE", root_.c_str(), 1); }
  void TearDown() override {
    fs::remove_all(root_);
    setenv("KVATTN_CACHE", usual_.c_str(), 1);
  }

  const std::string usual_ =
      std::getenv("KVATTN_CACHE") != nullptr ? std::getenv("KVATTN_CACHE") : "";
};

TEST_F(VulkanCache, DamagedFilesNeverReachTheDriverAndAreReplaced) {
  ASSERT_EQ(run(), 0);
  const int pipelines = run();
  ASSERT_GT(pipelines, 0);
  const std::array<std::function<void(const fs::path&)>, 4> damages{
      [](const fs::path& file) { fs::resize_file(file, 0); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { fs::resize_file(file, uintmax_t{1} << 33); },
      [](const fs::path& file) {
        std::fstream(file, std::ios::in | std::ios::out).seekp(-3, std::ios::end) << "bad";
      }};
  for (const auto& damage : damages) {
    for (const auto& file : fs::directory_iterator(root_ / "vulkan")) damage(file.path());
    EXPECT_EQ(run(), 0);
    EXPECT_EQ(run(), pipelines);
  }
}

TEST_F(VulkanCache, ItMayBeUnwritable) {
  std::ofstream(root_) << "a file in the directory's place";
  EXPECT_EQ(run(), 0);
  EXPECT_EQ(run(), 0);
}

// ---- Under KVATTN_SHIM_FLUSH ----

TEST(VulkanFlushing, SubnormalHalvesCountInQAndVAndInTheScalesOfK) {
  for (const auto& [variant, queries] : {std::pair{"coopmat", 19}, {"dot", 19}, {"tiled", 1}}) {
    const kva::Context context(vulkan_options(variant));
    Case spec = kPrefill;
    spec.queries = queries;
    spec.q_format = KVA_FORMAT_F16;
    Operands operands(spec);
    for (const auto& [array, size] :
         {std::pair{&operands.q, 1e-5F}, {&operands.k, 1e-3F}, {&operands.v, 1e-5F}}) {
      fill(array->tensor(), [peak = size](const Index& at) {
        return peak * std::sin(static_cast<float>((at.token + 1) * (at.i + 1)));
      });
    }
    operands.attention.scale *= 1e8F;
    expect_right(solve(context, operands.attention), operands.attention);
    EXPECT_EQ(context.info().disabled_kernels, 0) << variant;
  }
}

// ---- Under KVATTN_SHIM_GPU and KVATTN_SHIM_MATRIX ----

TEST(VulkanAsGpu, IsChosenUnaskedAndMultipliesMatrices) {
  auto options = kva::make<kva_context_options>();
  options.backend = KVA_BACKEND_VULKAN;
  const kva::Context context(options);
  EXPECT_STREQ(context.info().variant, "coopmat");
  expect_right(context, kPrefill);
  EXPECT_EQ(context.info().disabled_kernels, 0);
}

TEST(VulkanAsGpu, WorkspaceIsFlatAndWithinSixteenMebibytes) {
  const kva::Context context(vulkan_options("tiled"));
  for (const int64_t queries : {1, 512, 16384}) {
    const auto workspace = [&](int64_t keys) {
      const kva_tensor rows = kva::tensor(nullptr, KVA_FORMAT_F32, {1, 32, queries, 128});
      const kva_tensor cache = kva::tensor(nullptr, KVA_FORMAT_Q8_0, {1, 8, keys, 128});
      return context.plan(kva::attention(rows, cache, cache, rows)).workspace_bytes;
    };
    EXPECT_LE(workspace(512), 16 << 20);
    EXPECT_EQ(workspace(131072), workspace(512));
  }
}

}  // namespace
}  // namespace kvattn::testing
