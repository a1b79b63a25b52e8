#include "backends/vulkan/facts.h"

#include <algorithm>
#include <thread>

#include "backends/vulkan/instance.h"

namespace kvattn::vulkan {
namespace {

// Everything that a device says of itself.
class Report {
 public:
  Report(vk::PhysicalDevice device, const Dispatch& dispatch)
      : device_(device),
        dispatch_(dispatch),
        extensions_(device.enumerateDeviceExtensionProperties(nullptr, dispatch)) {}

  [[nodiscard]] bool has(std::string_view extension) const {
    return std::ranges::any_of(extensions_, [&](const vk::ExtensionProperties& known) {
      return extension == known.extensionName.data();
    });
  }

  template <class Features>
  [[nodiscard]] Features features() const {
    Features wanted;
    vk::PhysicalDeviceFeatures2 all{.pNext = &wanted};
    device_.getFeatures2(&all, dispatch_);
    return wanted;
  }

  template <class Properties>
  [[nodiscard]] Properties properties() const {
    Properties wanted;
    vk::PhysicalDeviceProperties2 all{.pNext = &wanted};
    device_.getProperties2(&all, dispatch_);
    return wanted;
  }

  // The largest that the shaders can take.
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): only with older headers
  [[nodiscard]] std::optional<MatrixShape> matrix_shape() const {
    std::optional<MatrixShape> best;
#ifdef KVATTN_COOPERATIVE_MATRIX
    const auto floats = properties<vk::PhysicalDeviceVulkan12Properties>();
    if (!has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) ||
        features<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperativeMatrix == 0 ||
        features<vk::PhysicalDeviceVulkan12Features>().shaderFloat16 == 0 ||
        floats.shaderRoundingModeRTEFloat16 == 0 || floats.shaderRoundingModeRTEFloat32 == 0) {
      return best;
    }
    using Type = vk::ComponentTypeKHR;
    const auto volume = [](const MatrixShape& shape) {
      return shape.rows * shape.columns * shape.depth;
    };
    for (const auto& offer : device_.getCooperativeMatrixPropertiesKHR(dispatch_)) {
      const MatrixShape shape{static_cast<int>(offer.MSize), static_cast<int>(offer.NSize),
                              static_cast<int>(offer.KSize)};
      const bool suits = offer.scope == vk::ScopeKHR::eSubgroup && offer.AType == Type::eFloat16 &&
                         offer.BType == Type::eFloat16 && offer.CType == Type::eFloat32 &&
                         offer.ResultType == Type::eFloat32 &&
                         std::ranges::all_of(std::array{shape.rows, shape.columns, shape.depth},
                                             [](int side) { return side == 8 || side == 16; });
      if (suits && (!best || volume(shape) > volume(*best))) best = shape;
    }
#endif
    return best;
  }

  [[nodiscard]] int units(vk::PhysicalDeviceType type) const {
    if (type == vk::PhysicalDeviceType::eCpu)
      return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
    if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
      return static_cast<int>(
          properties<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>().shaderSMCount);
    if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
      return static_cast<int>(
          properties<vk::PhysicalDeviceShaderCoreProperties2AMD>().activeComputeUnitCount);
    }
    return type == vk::PhysicalDeviceType::eDiscreteGpu ? 32 : 8;
  }

 private:
  vk::PhysicalDevice device_;
  const Dispatch& dispatch_;
  std::vector<vk::ExtensionProperties> extensions_;
};

int rank_of(vk::PhysicalDeviceType type) {
  using enum vk::PhysicalDeviceType;
  constexpr std::array kOrder{eDiscreteGpu, eIntegratedGpu, eVirtualGpu, eOther, eCpu};
  return static_cast<int>(std::ranges::find(kOrder, type) - kOrder.begin());
}

// Some drivers offer cooperative matrices that are slower than plain arithmetic, as llama.cpp has
// found. No property names a GPU's generation, so each is known by another trait.
bool has_fast_matrix(const Report& report, const vk::PhysicalDeviceProperties& basic) {
  constexpr uint32_t kIntel = 0x8086;
  if (basic.deviceType == vk::PhysicalDeviceType::eCpu) return false;
  const auto newest = report.properties<vk::PhysicalDeviceVulkan13Properties>();
  // Intel's are slow before Xe2, which is the first without subgroups of 8.
  if (basic.vendorID == kIntel) return newest.minSubgroupSize >= 16;
  // AMD's own drivers, unlike Mesa's, also offer them on GPUs without matrix units. Those units
  // came with RDNA 3, as did dot products of signed with unsigned bytes.
  const vk::DriverId driver = report.properties<vk::PhysicalDeviceVulkan12Properties>().driverID;
  if (driver == vk::DriverId::eAmdProprietary || driver == vk::DriverId::eAmdOpenSource)
    return newest.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0;
  return true;
}

// A thread has more registers in a narrow subgroup, but fast matrix units want at least 16 lanes.
void choose_subgroup(const Report& report, DeviceFacts& facts) {
  const auto sizes = report.properties<vk::PhysicalDeviceVulkan13Properties>();
  facts.sets_subgroup =
      static_cast<bool>(sizes.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute);
  facts.subgroup = static_cast<int>(
      facts.sets_subgroup ? std::clamp(facts.has_fast_matrix ? 16U : 8U, sizes.minSubgroupSize,
                                       sizes.maxSubgroupSize)
                          : report.properties<vk::PhysicalDeviceVulkan11Properties>().subgroupSize);
  if (facts.sets_subgroup) {
    facts.max_threads = static_cast<int>(std::min<int64_t>(
        facts.max_threads, int64_t{sizes.maxComputeWorkgroupSubgroups} * facts.subgroup));
  }
}

// What Vulkan 1.3 leaves optional, and the shaders need.
std::string missing_from(const Report& report, const vk::PhysicalDeviceFeatures& features,
                         const DeviceFacts& facts) {
  using enum vk::SubgroupFeatureFlagBits;
  const vk::SubgroupFeatureFlags operations = eVote | eArithmetic | eShuffle;
  const auto offered =
      report.properties<vk::PhysicalDeviceVulkan11Properties>().subgroupSupportedOperations;
  const auto floats = report.properties<vk::PhysicalDeviceVulkan12Properties>();
  const std::array<std::pair<bool, const char*>, 7> needs{{
      {features.shaderInt64 != 0, "shaderInt64"},
      {report.features<vk::PhysicalDeviceVulkan11Features>().storageBuffer16BitAccess != 0,
       "storageBuffer16BitAccess"},
      {floats.shaderSignedZeroInfNanPreserveFloat32 != 0, "shaderSignedZeroInfNanPreserveFloat32"},
      {(offered & operations) == operations, "subgroup votes, arithmetic and shuffles"},
      {facts.subgroup >= 4 && facts.subgroup <= 128, "subgroups of 4 to 128 threads"},
      {facts.max_threads >= 128, "groups of 128 threads"},
      {facts.shared_bytes >= 32768, "32 KiB of shared memory"},
  }};
  std::string missing;
  for (const auto& [is_met, name] : needs) {
    if (!is_met) missing.append(missing.empty() ? "it lacks " : ", ").append(name);
  }
  return missing;
}

}  // namespace

DeviceFacts describe(vk::PhysicalDevice device, const Dispatch& dispatch) {
  const vk::PhysicalDeviceProperties basic = device.getProperties(dispatch);
  const vk::PhysicalDeviceLimits& limits = basic.limits;
  DeviceFacts facts{.name = basic.deviceName.data(),
                    .rank = rank_of(basic.deviceType),
                    .is_software = basic.deviceType == vk::PhysicalDeviceType::eCpu};
  if (basic.apiVersion < VK_API_VERSION_1_3) {
    facts.unavailable = "it lacks Vulkan 1.3";
    return facts;
  }
  const Report report(device, dispatch);
  facts.identity.assign(basic.pipelineCacheUUID.begin(), basic.pipelineCacheUUID.end());
  facts.identity += std::to_string(basic.driverVersion);
  facts.units = report.units(basic.deviceType);
  facts.max_threads = static_cast<int>(
      std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]));
  facts.shared_bytes = static_cast<int>(limits.maxComputeSharedMemorySize);
  facts.max_groups = std::min(limits.maxComputeWorkGroupCount[0], 1U << 20);
  facts.matrix = report.matrix_shape();
  facts.has_fast_matrix = facts.matrix && has_fast_matrix(report, basic);
  choose_subgroup(report, facts);

  const auto newest = report.properties<vk::PhysicalDeviceVulkan13Properties>();
  facts.max_allocation = static_cast<int64_t>(std::min<uint64_t>(
      {report.properties<vk::PhysicalDeviceVulkan11Properties>().maxMemoryAllocationSize,
       newest.maxBufferSize, INT64_MAX / 2}));
  facts.has_dot = true;
  const auto floats = report.properties<vk::PhysicalDeviceVulkan12Properties>();
  // Without independence, f32 would have to keep its subnormals too.
  facts.can_preserve_halves =
      floats.shaderDenormPreserveFloat16 != 0 &&
      floats.denormBehaviorIndependence != vk::ShaderFloatControlsIndependence::eNone;
  facts.rounds_widths_alike =
      floats.roundingModeIndependence == vk::ShaderFloatControlsIndependence::eNone;
  facts.has_fast_dot = newest.integerDotProduct4x8BitPackedSignedAccelerated != 0;
  if (report.has(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) {
    facts.import_alignment =
        static_cast<int64_t>(report.properties<vk::PhysicalDeviceExternalMemoryHostPropertiesEXT>()
                                 .minImportedHostPointerAlignment);
  }
  facts.unavailable = missing_from(report, device.getFeatures(dispatch), facts);
  return facts;
}

}  // namespace kvattn::vulkan
