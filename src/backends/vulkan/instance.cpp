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
  // By rank, and then in the loader's order.
  const auto rank_of = [](const Adapter& adapter) { return adapter.facts.rank; };
  for (const vk::PhysicalDevice device : instance.handle.enumeratePhysicalDevices(dispatch)) {
    Adapter adapter{device, describe(device, dispatch)};
    const auto place = std::ranges::upper_bound(instance.adapters, rank_of(adapter), {}, rank_of);
    instance.adapters.insert(place, std::move(adapter));
  }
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
