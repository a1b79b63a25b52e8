#include "backends/vulkan/kernels.h"

#include <cstdio>

#include "backends/vulkan/disk_cache.h"

namespace kvattn::vulkan {
namespace {

constexpr uint32_t kConstantCount = sizeof(Constants) / sizeof(int32_t);
static_assert(std::has_unique_object_representations_v<Constants>);

template <class T>
std::string_view bytes_of(const T* data, size_t count) {
  return {reinterpret_cast<const char*>(data), count * sizeof(T)};
}

struct FloatMode {
  uint32_t execution_mode, capability;
};
constexpr FloatMode kDenormPreserve{4459, 4464};
constexpr FloatMode kRoundingModeRte{4462, 4467};

// For a mode that depends on the device, since no specialization constant can choose one.
void add_mode(std::vector<uint32_t>& code, FloatMode mode, uint32_t bits) {
  constexpr uint32_t kOpEntryPoint = 15;
  constexpr uint32_t kOpExecutionMode = 16;
  constexpr uint32_t kOpCapability = 17;
  constexpr int kHeaderWords = 5;
  // An instruction's first word is its length, then its opcode.
  auto entry = code.begin() + kHeaderWords;
  while ((*entry & 0xFFFF) != kOpEntryPoint) entry += *entry >> 16;
  code.insert(entry + (*entry >> 16),
              {4 << 16 | kOpExecutionMode, entry[2], mode.execution_mode, bits});
  code.insert(code.begin() + kHeaderWords, {2 << 16 | kOpCapability, mode.capability});
}

// The most keys that a group takes in one dispatch. Older releases of lavapipe silently end a
// thread's loops after 65,535 turns in all. Without matrices, prefill adds one key after another,
// and a longer chain would cost precision `exact` its bound.
int span_of(Shader shader, const DeviceFacts& device) {
  if (device.is_software) return 2048;
  if (shader == Shader::decode) return 8192;
  return shader == Shader::prefill_matrix ? 32768 : 4096;
}

// Vulkan does not tell how many a multiprocessor holds. NVIDIA's registers allow this many.
int resident_threads(const Tiling& tiling) {
  if (tiling.shader != Shader::decode) return 256;
  return tiling.constants.rows <= 4 ? 512 : 384;
}

gpu::AttentionKernel describe(const Tiling& tiling, const DeviceFacts& device) {
  const Constants& constants = tiling.constants;
  const bool is_decode = tiling.shader == Shader::decode;
  const bool in_halves = tiling.shader == Shader::prefill_matrix;
  const char* arithmetic = in_halves ? "f16" : "f32";
  const int resident = std::max(resident_threads(tiling) / constants.threads, 1);
  const bool is_fast = in_halves && device.has_fast_matrix;
  return {.key_arithmetic = tiling.shader == Shader::prefill_dot ? "int8" : arithmetic,
          .value_arithmetic = arithmetic,
          .is_decode = is_decode,
          .rows = constants.rows,
          .keys = constants.keys,
          .size = std::max(constants.key_size, constants.value_size),
          .span = span_of(tiling.shader, device),
          .resident_groups = device.units * resident,
          .launch_operations =
              device.units * (is_fast ? gpu::kUnitMatrixOperations : gpu::kUnitPlainOperations)};
}

}  // namespace

vk::UniquePipeline Kernels::build(Shader shader, const Constants* constants) const {
  const Dispatch& dispatch = device_.dispatch;
  std::vector<uint32_t> code(code_of(shader).begin(), code_of(shader).end());
  if (constants != nullptr && constants->flushes_halves == 0) add_mode(code, kDenormPreserve, 16);
  if (shader == Shader::prefill_matrix && device_.facts.rounds_widths_alike)
    add_mode(code, kRoundingModeRte, 32);
  const vk::UniqueShaderModule module = device_.handle.createShaderModuleUnique(
      {.codeSize = code.size() * sizeof(uint32_t), .pCode = code.data()}, nullptr, dispatch);
  vk::PipelineShaderStageCreateInfo stage{
      .stage = vk::ShaderStageFlagBits::eCompute, .module = *module, .pName = "main"};

  std::array<vk::SpecializationMapEntry, kConstantCount> entries;
  for (uint32_t id = 0; id < kConstantCount; ++id)
    entries[id] = vk::SpecializationMapEntry{id, 4 * id, 4};
  const vk::SpecializationInfo values{kConstantCount, entries.data(), sizeof(Constants), constants};
  const vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup{
      .requiredSubgroupSize = static_cast<uint32_t>(device_.facts.subgroup)};
  if (constants != nullptr) {
    stage.pSpecializationInfo = &values;
    stage.flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups;
    if (device_.facts.sets_subgroup) stage.pNext = &subgroup;
  }

  std::string subject = device_.facts.name;
  subject.append(bytes_of(&shader, 1)).append(bytes_of(constants, constants != nullptr ? 1 : 0));
  const CacheFile file(subject,
                       std::string(bytes_of(code.data(), code.size())) + device_.facts.identity);
  const std::string kept = file.read();
  const vk::UniquePipelineCache cache = device_.handle.createPipelineCacheUnique(
      {.initialDataSize = kept.size(), .pInitialData = kept.data()}, nullptr, dispatch);
  auto built = device_.handle.createComputePipelineUnique(
      *cache, {.stage = stage, .layout = layout_}, nullptr, dispatch);
  if (kept.empty()) {
    const std::vector<uint8_t> data = device_.handle.getPipelineCacheData(*cache, dispatch);
    file.write(bytes_of(data.data(), data.size()));
  }
  return std::move(built.value);
}

vk::UniquePipeline Kernels::try_build(const Tiling& tiling) const {
  try {
    return build(tiling.shader, &tiling.constants);
  } catch (const vk::SystemError& error) {
    if (is_out_of_memory(error) || error.code() == vk::Result::eErrorDeviceLost) throw;
    std::fprintf(stderr,
                 "kvattn: on %s, a kernel is disabled, since the driver cannot build it: %s\n",
                 device_.facts.name.c_str(), error.what());
    return {};
  }
}

const gpu::AttentionKernel* Kernels::attention(const Tiling& tiling, const Check& check) {
  const auto build_all = [&] {
    // So that a prepared call has nothing left to build.
    pipeline(gpu::Utility::merge_splits);
    pipeline(gpu::Utility::check);
    return Attention::Built{translated("build a pipeline", [&] { return try_build(tiling); }),
                            describe(tiling, device_.facts)};
  };
  return attention_.get(tiling, build_all, check);
}

vk::Pipeline Kernels::pipeline(gpu::Utility utility) {
  auto& [lock, kept] = utilities_[static_cast<int>(utility)];
  const std::lock_guard guard(lock);
  if (!kept)
    kept = translated("build a pipeline",
                      [&] { return build(static_cast<Shader>(utility), nullptr); });
  return *kept;
}

}  // namespace kvattn::vulkan
