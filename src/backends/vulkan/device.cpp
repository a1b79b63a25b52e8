#include "backends/vulkan/device.h"

namespace kvattn::vulkan {
namespace {

// One that does not draw, if there is one, so that the desktop stays responsive.
uint32_t compute_family(vk::PhysicalDevice device, const Dispatch& dispatch) {
  std::optional<uint32_t> chosen;
  for (uint32_t index = 0; const auto& family : device.getQueueFamilyProperties(dispatch)) {
    if (family.queueFlags & vk::QueueFlagBits::eCompute) {
      if (!(family.queueFlags & vk::QueueFlagBits::eGraphics)) return index;
      chosen = chosen.value_or(index);
    }
    ++index;
  }
  if (!chosen) fail(KVA_UNSUPPORTED, "the Vulkan device has no queue that computes");
  return *chosen;
}

}  // namespace

LogicalDevice::LogicalDevice(const Instance& instance, const Adapter& adapter)
    : dispatch(instance.dispatch),
      facts(adapter.facts),
      physical(adapter.handle),
      queue_family(compute_family(physical, dispatch)) {
  const vk::Bool32 has_matrix = facts.matrix ? VK_TRUE : VK_FALSE;
  vk::PhysicalDeviceVulkan13Features features13{.subgroupSizeControl = VK_TRUE,
                                                .computeFullSubgroups = VK_TRUE,
                                                .shaderIntegerDotProduct = VK_TRUE,
                                                .maintenance4 = VK_TRUE};
  vk::PhysicalDeviceVulkan12Features features12{.pNext = &features13,
                                                .shaderFloat16 = has_matrix,
                                                .uniformBufferStandardLayout = VK_TRUE,
                                                .bufferDeviceAddress = VK_TRUE,
                                                .vulkanMemoryModel = has_matrix,
                                                .vulkanMemoryModelDeviceScope = has_matrix};
  const vk::PhysicalDeviceVulkan11Features features11{.pNext = &features12,
                                                      .storageBuffer16BitAccess = VK_TRUE};
  const vk::PhysicalDeviceFeatures features{.shaderInt64 = VK_TRUE};
  std::vector<const char*> extensions;
  if (facts.import_alignment != 0) extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
#ifdef KVATTN_COOPERATIVE_MATRIX
  vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices{.cooperativeMatrix = VK_TRUE};
  if (facts.matrix) {
    features13.pNext = &matrices;
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  }
#endif
  const float priority = 0.5F;
  const vk::DeviceQueueCreateInfo queues{
      .queueFamilyIndex = queue_family, .queueCount = 1, .pQueuePriorities = &priority};
  handle = physical.createDevice({.pNext = &features11,
                                  .queueCreateInfoCount = 1,
                                  .pQueueCreateInfos = &queues,
                                  .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                  .ppEnabledExtensionNames = extensions.data(),
                                  .pEnabledFeatures = &features},
                                 nullptr, dispatch);
  dispatch.init(handle);
  queue = handle.getQueue(queue_family, 0, dispatch);
}

LogicalDevice::LogicalDevice(const kva_vulkan_device& engine)
    : physical(static_cast<VkPhysicalDevice>(engine.physical_device)),
      handle(static_cast<VkDevice>(engine.device)),
      queue(static_cast<VkQueue>(engine.queue)),
      queue_family(engine.queue_family),
      is_lent(true) {
  for (const auto& [name, given] : {std::pair{"instance", engine.instance},
                                    {"physical_device", engine.physical_device},
                                    {"device", engine.device},
                                    {"queue", engine.queue}})
    require(given != nullptr, "vulkan has a null ", name);
  constexpr uint32_t kKnown =
      KVA_VULKAN_COOPERATIVE_MATRIX | KVA_VULKAN_INTEGER_DOT | KVA_VULKAN_HOST_IMPORT;
  require_known(engine.features, 0, kKnown, "vulkan has features ", engine.features,
                "; combine KVA_VULKAN_COOPERATIVE_MATRIX, _INTEGER_DOT and _HOST_IMPORT");
  dispatch.init(engine.get_instance_proc_addr != nullptr
                    ? reinterpret_cast<PFN_vkGetInstanceProcAddr>(engine.get_instance_proc_addr)
                    : system_loader());
  dispatch.init(vk::Instance(static_cast<VkInstance>(engine.instance)));
  dispatch.init(handle);

  const auto families = physical.getQueueFamilyProperties(dispatch);
  require(queue_family < families.size() &&
              (families[queue_family].queueFlags & vk::QueueFlagBits::eCompute),
          "vulkan has queue_family ", queue_family, ", which is not one that computes");
  if (dispatch.vkGetPhysicalDeviceProperties2 == nullptr ||
      dispatch.vkGetDeviceBufferMemoryRequirements == nullptr)
    fail(KVA_UNSUPPORTED, "vulkan has an instance or a device that was not made for Vulkan 1.3");
  require((engine.features & KVA_VULKAN_HOST_IMPORT) == 0 ||
              dispatch.vkGetMemoryHostPointerPropertiesEXT != nullptr,
          "vulkan has KVA_VULKAN_HOST_IMPORT, but its device lacks VK_EXT_external_memory_host");
  facts = describe(physical, dispatch);
  if (!facts.unavailable.empty())
    fail(KVA_UNSUPPORTED, facts.name, " is unavailable: ", facts.unavailable);
  if ((engine.features & KVA_VULKAN_COOPERATIVE_MATRIX) == 0) facts.matrix.reset();
  if ((engine.features & KVA_VULKAN_INTEGER_DOT) == 0) facts.has_dot = facts.has_fast_dot = false;
  if ((engine.features & KVA_VULKAN_HOST_IMPORT) == 0) facts.import_alignment = 0;
}

LogicalDevice::~LogicalDevice() {
  if (!is_lent) handle.destroy(nullptr, dispatch);
}

}  // namespace kvattn::vulkan
