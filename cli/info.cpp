#include <fmt/format.h>

#include <array>
#include <kvattn/kvattn.hpp>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "common/left_out.h"
#include "harness/targets.h"

namespace kvattn::cli {
namespace {

double bits_per_value(const kva_format_info& format) {
  return 8 * static_cast<double>(format.block_bytes) / static_cast<double>(format.block_values);
}

std::string device_of(const kva_target_info& target) {
  return kva::Context(harness::options_for(target, 1)).info().device_name;
}

struct Gpu {
  const char* backend;
  int number;
  kva_device_info info;
};

std::vector<Gpu> gpus() {
  std::vector<Gpu> all;
  kva_backend last = KVA_BACKEND_CPU;
  for (const kva_target_info& target : kva::targets()) {
    if (std::exchange(last, target.backend) == target.backend || !harness::is_gpu(last)) continue;
    for (int number = 0; const kva_device_info& device : kva::devices(target.backend))
      all.push_back({target.backend_name, number++, device});
  }
  return all;
}

// How to get a backend that the build left out. The commands are for the source directory.
struct Recipe {
  std::string_view backend, needs, pip, make;
};

constexpr std::array<Recipe, 5> kRecipes{{
    {"cpu", "only the C++ compiler", "pip install .", "make INSTRUCTION_SETS=all"},
    {"cuda", "Linux, and the CUDA toolkit's nvcc", "KVATTN_CUDA_ARCHITECTURES=native pip install .",
     "make gpu CUDA=native"},
    {"hip", "Linux, and ROCm, or HIP with clang 19",
     "KVATTN_HIP_ARCHITECTURES=native pip install .", "make gpu HIP=native"},
    {"vulkan", "a Vulkan SDK in VULKAN_SDK, or glslc and vulkan.hpp (Debian: glslc libvulkan-dev)",
     "pip install . --config-settings cmake.define.KVATTN_VULKAN=ON", "make vulkan"},
    {"metal", "macOS 15 on Apple silicon, and Xcode", "pip install .", "make"},
}};

// Null unless the build left the target out.
const Recipe* recipe_for(const kva_target_info& target) {
  if (target.unavailable == nullptr ||
      !std::string_view(target.unavailable).ends_with(KVATTN_SEE_INFO))
    return nullptr;
  const auto* recipe = std::ranges::find(kRecipes, target.backend_name, &Recipe::backend);
  return recipe == kRecipes.end() ? nullptr : recipe;
}

std::string reason_of(const kva_target_info& target) {
  const std::string reason = target.unavailable;
  return reason.substr(0, reason.rfind(KVATTN_SEE_INFO));
}

void print_recipes() {
  const Recipe* last = nullptr;
  for (const kva_target_info& target : kva::targets()) {
    const Recipe* recipe = recipe_for(target);
    if (recipe == nullptr || recipe == last) continue;
    if (last == nullptr)
      fmt::print("\nto get what this build lacks, in kvattn's source directory\n");
    fmt::print("  {0:<14} needs: {2}\n  {1:<14} pip:   {3}\n  {1:<14} make:  {4}\n",
               recipe->backend, "", recipe->needs, recipe->pip, recipe->make);
    last = recipe;
  }
}

std::string state_of(const kva_target_info& target) {
  if (target.unavailable != nullptr) return reason_of(target);
  return harness::is_gpu(target.backend)
             ? fmt::format("available on device {}, {}", target.device, device_of(target))
             : "available";
}

void print_json(const kva_context_info& cpu) {
  nlohmann::ordered_json report{{"version", kva_version()},
                                {"processor", cpu.device_name},
                                {"instruction_set", cpu.variant},
                                {"threads", cpu.threads}};
  for (const kva_target_info& target : kva::targets()) {
    auto& entry = report["backends"].emplace_back(
        nlohmann::ordered_json{{"backend", target.backend_name},
                               {"variant", target.variant},
                               {"available", target.unavailable == nullptr}});
    if (target.unavailable != nullptr) {
      entry["reason"] = reason_of(target);
      if (const Recipe* recipe = recipe_for(target))
        entry["to_get"] = {{"needs", recipe->needs}, {"pip", recipe->pip}, {"make", recipe->make}};
    } else {
      entry["device"] = target.device;
      entry["device_name"] = device_of(target);
    }
  }
  report["devices"] = nlohmann::ordered_json::array();
  for (const auto& [backend, number, device] : gpus()) {
    auto& entry = report["devices"].emplace_back(
        nlohmann::ordered_json{{"backend", backend},
                               {"device", number},
                               {"device_name", device.name},
                               {"software", device.is_software != 0},
                               {"available", device.unavailable == nullptr}});
    if (device.unavailable != nullptr) entry["reason"] = device.unavailable;
  }
  for (const kva_format id : kva::formats()) {
    const kva_format_info format = kva::describe(id);
    report["formats"].push_back({{"name", format.name},
                                 {"bits_per_value", bits_per_value(format)},
                                 {"block_values", format.block_values},
                                 {"block_bytes", format.block_bytes},
                                 {"rotated", format.rotation_values != 0}});
  }
  fmt::print("{}\n", report.dump(2));
}

void print_text(const kva_context_info& cpu) {
  fmt::print(
      "kvattn {}\nprocessor        {}\ninstruction set  {}\nthreads          {}\n\nbackends\n",
      kva_version(), cpu.device_name, cpu.variant, cpu.threads);
  for (const kva_target_info& target : kva::targets()) {
    fmt::print("  {:<14} {:<9} {}\n", target.backend_name, target.variant, state_of(target));
  }
  print_recipes();
  const std::vector<Gpu> devices = gpus();
  if (!devices.empty()) fmt::print("\ndevices\n");
  for (const auto& [backend, number, device] : devices) {
    fmt::print("  {:<14} {:<9} {}{}{}\n", backend, number, device.name,
               device.is_software != 0 ? "; a software driver" : "",
               device.unavailable != nullptr ? std::string("; ") + device.unavailable : "");
  }
  fmt::print("\nformats    bits per value  values per block\n");
  for (const kva_format id : kva::formats()) {
    const kva_format_info format = kva::describe(id);
    fmt::print("  {:<8} {:>14.3f} {:>17}{}\n", format.name, bits_per_value(format),
               format.block_values, format.rotation_values != 0 ? "  rotated" : "");
  }
}

}  // namespace

int info(bool json) {
  const kva::Context context;
  (json ? print_json : print_text)(context.info());
  return 0;
}

}  // namespace kvattn::cli
