// Takes the backend's place in a build that has no Vulkan.
#include "backends/vulkan/backend.h"
#include "common/left_out.h"
#include "core/error.h"

namespace kvattn::vulkan {
namespace {

constexpr const char* kWhy = "this build has no Vulkan" KVATTN_SEE_INFO;

}  // namespace

int device_count() { return 0; }
DeviceListing list_device(int /*index*/) { return {"", kWhy}; }

int target_count() { return 1; }
Target target(int /*index*/) { return {KVA_BACKEND_VULKAN, "vulkan", "tiled", kWhy}; }

std::unique_ptr<Backend> create(const kva_context_options& /*options*/) {
  fail(KVA_UNSUPPORTED, "the vulkan backend is unavailable: ", kWhy);
}

}  // namespace kvattn::vulkan
