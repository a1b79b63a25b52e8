#include "host.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <optional>
#include <string_view>

#include "libraries.h"
#include "report.h"

namespace kvattn::ggml {
namespace {

// By path, since a host may have loaded it under any version's name and out of the global scope.
void* open_loaded_ggml() {
  const std::vector<std::string> paths = loaded_libraries("libggml-base");
  return paths.empty() ? nullptr : dlopen(paths[0].c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("its ggml has an unknown ") + what);
}

}  // namespace

void* find_host_function(const char* name) {
  static void* const library = open_loaded_ggml();
  return dlsym(library != nullptr ? library : RTLD_NEXT, name);
}

bool uses_another_ggml(const Device& device) {
  Dl_info place{};
  if (dladdr(reinterpret_cast<void*>(device.name), &place) == 0) return false;
  void* library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  const void* function = dlsym(library, "ggml_init");
  dlclose(library);
  return function != nullptr && function != find_host_function("ggml_init");
}

const Host* Host::get() {
  static const std::optional<Host> host = []() -> std::optional<Host> {
    try {
      return Host();
    } catch (const std::exception& error) {
      report_declined("this program", error.what());
      return std::nullopt;
    }
  }();
  return host ? &*host : nullptr;
}

Host::Host() { probe(); }

// Has the host build a small attention node, and reads it back through our own layouts.
void Host::probe() {
  Arena* (*const create_arena)(ArenaOptions) = HostFunction("ggml_init");
  void (*const free_arena)(Arena*) = HostFunction("ggml_free");
  Tensor* (*const new_tensor)(Arena*, int, int64_t, int64_t, int64_t, int64_t) =
      HostFunction("ggml_new_tensor_4d");
  Tensor* (*const attend)(Arena*, Tensor*, Tensor*, Tensor*, Tensor*, float, float, float) =
      HostFunction("ggml_flash_attn_ext");
  void (*const add_sinks)(Tensor*, Tensor*) = HostFunction("ggml_flash_attn_ext_add_sinks");
  Tensor* (*const map_custom)(Arena*, Tensor*, CustomOperator::Function, int, void*) =
      HostFunction("ggml_map_custom1");
  Graph* (*const new_graph)(Arena*) = HostFunction("ggml_new_graph");
  void (*const add_to_graph)(Graph*, Tensor*) = HostFunction("ggml_build_forward_expand");
  void* (*const data_of)(const Tensor*) = HostFunction("ggml_get_data");
  const char* (*const op_name)(int) = HostFunction("ggml_op_name");

  constexpr int kF32 = 0;
  constexpr int kF16 = 1;
  expect(std::string_view(type_name(kF32)) == "f32" && std::string_view(type_name(kF16)) == "f16",
         "numbering of types");
  const std::unique_ptr<Arena, void (*)(Arena*)> owner(create_arena({.bytes = 1 << 20}),
                                                       free_arena);
  Arena* arena = owner.get();
  const std::array<Tensor*, 10> sources{
      new_tensor(arena, kF32, 32, 3, 4, 1), new_tensor(arena, kF16, 32, 64, 2, 1),
      new_tensor(arena, kF16, 16, 64, 2, 1), new_tensor(arena, kF16, 64, 64, 1, 1),
      new_tensor(arena, kF32, 4, 1, 1, 1)};
  Tensor* result = attend(arena, sources[0], sources[1], sources[2], sources[3], 0.5F, 8, 30);
  add_sinks(result, sources[4]);

  const auto bits = [](float value) { return std::bit_cast<int32_t>(value); };
  expect(sources[1]->type == kF16 && result->extents == std::array<int64_t, 4>{16, 4, 3, 1} &&
             result->strides == std::array<size_t, 4>{4, 64, 256, 768} &&
             result->parameters == std::array<int32_t, 16>{bits(0.5F), bits(8), bits(30)} &&
             result->sources == sources && result->data == data_of(result) && result->op > 0 &&
             result->op < kMaxOps && std::string_view(op_name(result->op)) == "FLASH_ATTN_EXT",
         "tensor layout");

  const CustomOperator::Function nothing = [](Tensor*, const Tensor*, int, int, void*) {};
  const Tensor* mapped = map_custom(arena, sources[0], nothing, kAllThreads, this);
  CustomOperator custom{};
  std::memcpy(&custom, mapped->parameters.data(), sizeof custom);
  expect(custom.function == nothing && custom.threads == kAllThreads && custom.user == this,
         "layout of custom operators");

  custom_op_ = mapped->op;
  attention_op_ = result->op;
  constexpr std::array<std::string_view, 5> kViews{"NONE", "VIEW", "RESHAPE", "PERMUTE",
                                                   "TRANSPOSE"};
  for (int op = 0; op < attention_op_; ++op)
    view_ops_[op] = std::ranges::count(kViews, op_name(op)) != 0;

  const int32_t flags_before = result->flags;
  add_to_graph(new_graph(arena), result);
  compute_flag_ = result->flags & ~flags_before;
}

bool Host::needs_result(const Tensor& node) const {
  return (node.flags & compute_flag_) == compute_flag_ && std::ranges::count(node.extents, 0) == 0;
}

}  // namespace kvattn::ggml
