// Chooses a device and a variant for a context, and a shader for each call.
#include "backends/vulkan/backend.h"

#include "backends/gpu/backend.h"
#include "backends/gpu/known_answer.h"
#include "backends/gpu/operands.h"
#include "backends/vulkan/gpu.h"
#include "common/choice.h"
#include "common/left_out.h"

namespace kvattn::vulkan {
namespace {

constexpr const char* kName = "vulkan";

// A variant is a way to multiply in prefill.
struct Variant {
  const char* name;
  Shader shader;
};

constexpr std::array<Variant, 3> kVariants{{{"coopmat", Shader::prefill_matrix},
                                            {"dot", Shader::prefill_dot},
                                            {"tiled", Shader::prefill_tiled}}};

// Null if nothing does.
const char* what_rules_out(const Variant& variant, const DeviceFacts& device) {
  if (code_of(variant.shader).empty())
    return "this build's glslc was too old for it" KVATTN_SEE_INFO;
  if (variant.shader == Shader::prefill_matrix && !device.matrix)
    return "the device has no cooperative matrices of f16 that sum in f32";
  if (variant.shader == Shader::prefill_dot && !device.has_dot)
    return "the device has no integer dot products";
  return nullptr;
}

// An instruction that the driver only imitates is slower than plain arithmetic.
bool is_worthwhile(const Variant& variant, const DeviceFacts& device) {
  if (variant.shader == Shader::prefill_matrix) return device.has_fast_matrix;
  return variant.shader != Shader::prefill_dot || device.has_fast_dot;
}

const Variant& choose_variant(const char* wanted, const DeviceFacts& device) {
  if (wanted == nullptr) {
    for (const Variant& variant : kVariants)
      if (what_rules_out(variant, device) == nullptr && is_worthwhile(variant, device))
        return variant;
    return kVariants.back();
  }
  Choices names;
  for (const Variant& variant : kVariants) names.emplace_back(variant.name);
  const Variant& variant = kVariants[choose("variant", wanted, names)];
  if (const char* obstacle = what_rules_out(variant, device))
    fail(KVA_UNSUPPORTED, "variant is '", wanted, "', but ", obstacle);
  return variant;
}

// Contexts on one device share it, and so its pipelines, for as long as it works.
std::shared_ptr<Connection> connect(const kva_context_options& options) {
  const Instance& instance = system_instance();
  if (instance.adapters.empty())
    fail(KVA_UNSUPPORTED, "the vulkan backend is unavailable: ", instance.unavailable);
  require(options.device >= 0 && options.device < std::ssize(instance.adapters), "device is ",
          options.device, ", but vulkan has ", instance.adapters.size());
  const Adapter& adapter = instance.adapters[options.device];
  const DeviceFacts& facts = adapter.facts;
  if (!facts.unavailable.empty())
    fail(KVA_UNSUPPORTED, facts.name, " is unavailable: ", facts.unavailable);
  if (facts.is_software && options.allow_software == 0) {
    fail(KVA_UNSUPPORTED, "vulkan device ", options.device, ", ", facts.name,
         ", is a software driver, which is used only when asked for: with --device, KVATTN_DEVICE "
         "or allow_software");
  }
  static std::mutex lock;
  static auto& open = *new std::vector<std::weak_ptr<Connection>>(instance.adapters.size());
  const std::lock_guard guard(lock);
  std::shared_ptr<Connection> connection = open[options.device].lock();
  if (!connection || connection->stream.is_broken())
    open[options.device] = connection = std::make_shared<Connection>(instance, adapter);
  return connection;
}

class Vulkan final : public gpu::GpuBackend {
 public:
  Vulkan(const kva_context_options& options, std::shared_ptr<Connection> connection)
      : variant_(choose_variant(options.variant, connection->device.facts)),
        ordinal_(options.device),
        gpu_(std::move(connection)) {}

  [[nodiscard]] Target target() const override {
    return {KVA_BACKEND_VULKAN, kName, variant_.name, nullptr, ordinal_};
  }
  [[nodiscard]] const char* device_name() const override { return gpu_.facts().name.c_str(); }
  [[nodiscard]] const Gpu& device() const override { return gpu_; }
  [[nodiscard]] int disabled_kernels() const override { return gpu_.kernels().failures(); }

  [[nodiscard]] Plan plan(const Problem& problem, int /*threads*/) const override {
    gpu::require_supported(problem);
    const auto check = [this, &problem](const gpu::AttentionKernel& kernel) {
      return gpu::answers_rightly(gpu_, kernel, problem, device_name(), variant_.name);
    };
    for (const Shader shader : {Shader::decode, variant_.shader, Shader::prefill_tiled}) {
      const std::optional<Tiling> tiling = choose_tiling(shader, problem, gpu_.facts());
      if (!tiling) continue;
      const gpu::AttentionKernel* kernel = gpu_.kernels().attention(*tiling, check);
      if (kernel == nullptr) continue;
      const Plan plan = gpu::plan_attention(gpu_, problem, *kernel);
      gpu::small("the number of tiles of rows, over all batches and heads,", plan.items);
      return plan;
    }
    gpu::fail_without_kernel(device_name());
  }

 private:
  const Variant& variant_;
  int ordinal_;
  Gpu gpu_;
};

}  // namespace

int device_count() { return static_cast<int>(system_instance().adapters.size()); }

DeviceListing list_device(int index) {
  const DeviceFacts& facts = system_instance().adapters[index].facts;
  return {facts.name.c_str(), facts.unavailable.empty() ? nullptr : facts.unavailable.c_str(),
          facts.is_software};
}

int target_count() { return kVariants.size(); }

Target target(int index) {
  const Variant& variant = kVariants[index];
  const Instance& instance = system_instance();
  const char* first_obstacle = instance.adapters.empty() ? instance.unavailable.c_str() : nullptr;
  for (int ordinal = 0; ordinal < device_count(); ++ordinal) {
    const DeviceListing device = list_device(ordinal);
    const char* obstacle = device.unavailable;
    if (obstacle == nullptr) obstacle = what_rules_out(variant, instance.adapters[ordinal].facts);
    if (obstacle == nullptr && device.is_software)
      obstacle = "there is only a software driver, which is used when asked for by number";
    if (obstacle == nullptr) return {KVA_BACKEND_VULKAN, kName, variant.name, nullptr, ordinal};
    if (first_obstacle == nullptr) first_obstacle = obstacle;
  }
  return {KVA_BACKEND_VULKAN, kName, variant.name, first_obstacle};
}

std::unique_ptr<Backend> create(const kva_context_options& options) {
  return std::make_unique<Vulkan>(options, translated("open a device", [&] {
                                    return options.vulkan != nullptr
                                               ? std::make_shared<Connection>(*options.vulkan)
                                               : connect(options);
                                  }));
}

}  // namespace kvattn::vulkan
