// Chooses a device and a family of kernels for a context, and a tiling for each call.
#include "backends/simt/backend.h"

#include <strings.h>

#include <deque>

#include "backends/simt/attention.h"
#include "backends/simt/known_answer.h"
#include "backends/simt/modules.h"
#include "backends/simt/rows.h"
#include "core/error.h"

namespace kvattn::simt {
namespace {

struct Variant {
  kva_backend backend;
  Family family;
};

constexpr std::array<Variant, 6> kVariants{{{KVA_BACKEND_CUDA, Family::mma},
                                            {KVA_BACKEND_CUDA, Family::tiled},
                                            {KVA_BACKEND_HIP, Family::wmma11},
                                            {KVA_BACKEND_HIP, Family::wmma12},
                                            {KVA_BACKEND_HIP, Family::mfma},
                                            {KVA_BACKEND_HIP, Family::tiled}}};

struct KnownDevice {
  DeviceFacts facts{};
  std::string unavailable;
  KnownAnswers answers;

  [[nodiscard]] bool has(Family family) const {
    return family == facts.family || family == Family::tiled;
  }
};

// A vendor's driver and its devices.
struct Vendor {
  explicit Vendor(const char* vendor) : driver(load_driver(vendor, unavailable)), name(vendor) {
    if (driver == nullptr) return;
    name = driver->name();
    int count = 0;
    if (const Driver::Code code = driver->count_devices(&count); code != 0 || count == 0) {
      unavailable = code != 0 ? std::string("its runtime says: ") + driver->explain(code)
                              : "there is no device";
      return;
    }
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      KnownDevice& device = devices.emplace_back();
      if (const Driver::Code code = driver->describe(ordinal, &device.facts)) {
        device.unavailable = driver->explain(code);
      } else if (device.facts.lacks_code) {
        device.unavailable = std::string("the module has no code for ") + device.facts.name.data() +
                             "; `make gpu` builds it";
      }
    }
  }

  std::string unavailable;
  Driver* driver;
  const char* name;
  std::deque<KnownDevice> devices;
};

// Never destroyed, since contexts may outlive main.
Vendor& vendor_of(kva_backend backend) {
  if (backend == KVA_BACKEND_CUDA) {
    static Vendor& cuda = *new Vendor("cuda");
    return cuda;
  }
  static Vendor& hip = *new Vendor("hip");
  return hip;
}

Family choose_family(const kva_context_options& options, const KnownDevice& device) {
  if (options.variant == nullptr) return device.facts.family;
  std::string choices;
  for (const auto [backend, family] : kVariants) {
    if (backend != options.backend) continue;
    if (strcasecmp(options.variant, name_of(family)) == 0) {
      if (device.has(family)) return family;
      fail(KVA_UNSUPPORTED, "variant is '", options.variant, "', but ", device.facts.name.data(),
           " lacks that instruction");
    }
    choices.append(choices.empty() ? "" : ", ").append(name_of(family));
  }
  fail(KVA_INVALID_ARGUMENT, "variant is '", options.variant, "'; choose from ", choices);
}

class Simt final : public Backend {
 public:
  Simt(const kva_context_options& options, Vendor& vendor, KnownDevice& device)
      : family_(choose_family(options, device)),
        target_{options.backend, vendor.name, name_of(family_), nullptr, options.device},
        gpu_(*vendor.driver, options.device, device.facts),
        answers_(device.answers) {}

  [[nodiscard]] Target target() const override { return target_; }
  [[nodiscard]] const char* device_name() const override { return gpu_.facts().name.data(); }
  [[nodiscard]] int threads_for(int /*requested*/) const override { return 1; }
  [[nodiscard]] const Device& device() const override { return gpu_; }
  // It never moves, so captured calls stay valid.
  [[nodiscard]] int64_t workspace_to_allocate(int64_t /*needed*/) const override {
    return kMaxWorkspaceBytes;
  }
  [[nodiscard]] int disabled_kernels() const override { return answers_.failures(); }

  [[nodiscard]] Plan plan(const Problem& problem, int /*threads*/) const override {
    require_supported(problem);
    for (int kernel = 0; const Tiling& tiling : kTilings) {
      const bool allowed =
          tiling.family == Family::tiled || (tiling.family == family_ && !problem.exact);
      if (allowed && suits(tiling, problem, gpu_.facts()) && answers_.passes(gpu_, kernel, problem))
        return plan_attention(gpu_, problem, kernel);
      ++kernel;
    }
    fail(KVA_UNSUPPORTED, "no kernel for this call both fits ", device_name(),
         " and has passed its check");
  }

  void prepare(const Plan& /*plan*/) const override {}

  Outcome run(const Problem& problem, const Plan& plan, const Execution& how) const override {
    return launch_attention(gpu_, problem, plan, how);
  }

  void encode(const View& values, const View& cache, void* queue) const override {
    launch_convert(gpu_, values, cache, {}, queue);
  }
  void convert(const View& from, const View& to, std::optional<Direction> rotation,
               void* queue) const override {
    launch_convert(gpu_, from, to, rotation, queue);
  }
  void merge(const Parts& parts, const kvattn::Destination& destination,
             void* queue) const override {
    launch_merge(gpu_, parts, destination, queue);
  }

 private:
  Family family_;
  Target target_;
  Gpu gpu_;
  KnownAnswers& answers_;
};

}  // namespace

int target_count() { return kVariants.size(); }

Target target(int index) {
  const auto [backend, family] = kVariants[index];
  const Vendor& vendor = vendor_of(backend);
  Target target{
      backend, vendor.name, name_of(family),
      vendor.devices.empty() ? vendor.unavailable.c_str() : "no device has that instruction"};
  for (int ordinal = 0; const KnownDevice& device : vendor.devices) {
    if (!device.unavailable.empty()) {
      target.unavailable = device.unavailable.c_str();
    } else if (device.has(family)) {
      return {backend, vendor.name, name_of(family), nullptr, ordinal};
    }
    ++ordinal;
  }
  return target;
}

std::unique_ptr<Backend> create(const kva_context_options& options) {
  Vendor& vendor = vendor_of(options.backend);
  if (vendor.devices.empty())
    fail(KVA_UNSUPPORTED, "the ", vendor.name, " backend is unavailable: ", vendor.unavailable);
  require(options.device >= 0 && options.device < std::ssize(vendor.devices), "device is ",
          options.device, ", but ", vendor.name, " has ", vendor.devices.size());
  KnownDevice& device = vendor.devices[options.device];
  if (!device.unavailable.empty())
    fail(KVA_DEVICE_ERROR, vendor.name, " device ", options.device,
         " is unavailable: ", device.unavailable);
  return std::make_unique<Simt>(options, vendor, device);
}

}  // namespace kvattn::simt
