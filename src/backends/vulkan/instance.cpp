#include "backends/vulkan/instance.h"

#include <dlfcn.h>

#include <algorithm>

namespace kvattn::vulkan {
namespace {

#if defined(__APPLE__)
constexpr const char* kLoader = "libvulkan.1.dylib";
#elif defined(__ANDROID__)
constexpr const char* kLoader = "libvulkan.so";
#else
constexpr const char* kLoader = "libvulkan.so.1";
#endif

void open(Instance& instance) {
  Dispatch& dispatch = instance.dispatch;
  dispatch.init(system_loader());
  if (dispatch.vkEnumerateInstanceVersion == nullptr)
    fail(KVA_UNSUPPORTED, "the loader has only Vulkan 1.0");
  const vk::ApplicationInfo application{.pEngineName = "kvattn", .apiVersion = VK_API_VERSION_1_3};
  instance.handle = vk::createInstance({.pApplicationInfo = &application}, nullptr, dispatch);
  dispatch.init(instance.handle);
  for (const vk::PhysicalDevice device : instance.handle.enumeratePhysicalDevices(dispatch))
    instance.adapters.push_back({device, describe(device, dispatch)});
  std::ranges::stable_sort(instance.adapters, {},
                           [](const Adapter& adapter) { return adapter.facts.rank; });
  if (instance.adapters.empty()) instance.unavailable = "there is no device";
}

}  // namespace

PFN_vkGetInstanceProcAddr system_loader() {
  void* loader = dlopen(kLoader, RTLD_NOW | RTLD_LOCAL);
  void* entry = loader == nullptr ? nullptr : dlsym(loader, "vkGetInstanceProcAddr");
  if (entry == nullptr) fail(KVA_UNSUPPORTED, "there is no Vulkan loader: ", dlerror());
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);
}

const Instance& system_instance() {
  static const Instance& opened = *[] {
    auto* instance = new Instance;
    try {
      open(*instance);
    } catch (const vk::IncompatibleDriverError&) {
      instance->unavailable = "there is no Vulkan driver";
    } catch (const std::exception& error) {
      instance->adapters.clear();
      instance->unavailable = error.what();
    }
    return instance;
  }();
  return opened;
}

}  // namespace kvattn::vulkan
