// Takes the backend's place in a build that has no Vulkan.
#include "backends/vulkan/backend.h"
#include "common/left_out.h"
#include "core/error.h"

namespace kvattn::vulkan {
namespace {

const char* why() {
  static const std::string text = left_out("Vulkan");
  return text.c_str();
}

}  // namespace

int device_count() { return 0; }
DeviceListing list_device(int /*index*/) { return {"", why()}; }

int target_count() { return 1; }
Target target(int /*index*/) { return {KVA_BACKEND_VULKAN, "vulkan", "tiled", why()}; }

std::unique_ptr<Backend> create(const kva_context_options& /*options*/) {
  fail(KVA_UNSUPPORTED, "the vulkan backend is unavailable: ", why());
}

}  // namespace kvattn::vulkan
