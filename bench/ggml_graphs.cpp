// Forks lay their structs out differently, so this goes through public functions alone.
#include "bench/ggml_graphs.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "integrations/ggml/abi.h"

namespace kvattn::bench {
namespace {

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

}  // namespace

template <class Result, class... Arguments>
Result GgmlGraphs::call(const char* name, Arguments... arguments) const {
  void* function = dlsym(library_, name);
  if (function == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

GgmlGraphs::GgmlGraphs(const Setup& setup, const harness::Workload& workload)
    : setup_(setup), library_(open_library(setup.library)), backend_(create_backend()) {
  constexpr size_t kBytesPerGraph = 16384;
  arena_ = call("ggml_init",
                ggml::ArenaOptions{(workload.calls().size() + 1) * kBytesPerGraph, nullptr, true});
  void* mask = nullptr;
  if (const kva_tensor& given = workload.calls().front().mask; given.format != 0) {
    const int64_t rows = (given.tokens + 63) / 64 * 64;  // older releases want them padded
    padded_mask_ = harness::Array(given.format, {.tokens = rows, .size = given.size});
    harness::fill(padded_mask_.tensor(), [](const harness::Index& /*at*/) { return -INFINITY; });
    std::copy_n(harness::row_of(given, {}), given.batch_stride, padded_mask_.bytes().data());
    mask = call("ggml_new_tensor_2d", arena_, type_of(given.format), given.size, rows);
    place(mask, padded_mask_.bytes().data());
  }
  for (const kva_attention& attention : workload.calls())
    graphs_.push_back(graph_of(attention, mask));
}

void* GgmlGraphs::create_backend() const {
  const std::string& plugin = setup_.plugin;
  const int threads = setup_.threads;
  if (!setup_.gpu.empty()) {
    call<void>("ggml_backend_load_all");
    void* backend = call("ggml_backend_init_by_name", setup_.gpu.c_str(), nullptr);
    if (backend == nullptr) throw std::runtime_error("ggml has no device " + setup_.gpu);
    return backend;
  }
  if (plugin.empty()) {
    void* backend = call("ggml_backend_cpu_init");
    call<void>("ggml_backend_cpu_set_n_threads", backend, threads);
    return backend;
  }
  void* registry = call("ggml_backend_load", plugin.c_str());
  if (registry == nullptr) throw std::runtime_error("ggml did not load " + plugin);
  auto* backend = call<ggml::Backend*>(
      "ggml_backend_dev_init", call("ggml_backend_reg_dev_get", registry, size_t{0}), nullptr);
  call<ggml::SetThreads>("ggml_backend_reg_get_proc_address", registry, ggml::kSetThreads)(backend,
                                                                                           threads);
  return backend;
}

// If there is no such type, ggml ends the process.
int GgmlGraphs::type_of(kva_format format) const {
  const std::string_view wanted = kva::describe(format).name;
  for (int type = 0;; ++type) {
    const char* name = call<const char*>("ggml_type_name", type);
    if (name != nullptr && (wanted == name || wanted == name + std::string("a"))) return type;
  }
}

void GgmlGraphs::place(void* tensor, void* data) const {
  const auto bytes = call<size_t>("ggml_nbytes", tensor);
  if (setup_.gpu.empty()) {
    return call<void>("ggml_backend_tensor_alloc",
                      call("ggml_backend_cpu_buffer_from_ptr", data, bytes), tensor, data);
  }
  void* buffer = call("ggml_backend_alloc_buffer", backend_, bytes);
  if (buffer == nullptr) throw std::runtime_error("ggml has no memory on " + setup_.gpu);
  call<void>("ggml_backend_tensor_alloc", buffer, tensor,
             call("ggml_backend_buffer_get_base", buffer));
  call<void>("ggml_backend_tensor_set", tensor, data, size_t{0}, bytes);
}

void* GgmlGraphs::placed_view(void* view) const {
  if (!setup_.gpu.empty()) call<void>("ggml_backend_view_init", view);
  return view;
}

void* GgmlGraphs::token_major(const kva_tensor& tensor) const {
  const int64_t row_values = tensor.head_stride / kva::describe(tensor.format).block_bytes *
                             kva::describe(tensor.format).block_values;
  void* stored = call("ggml_new_tensor_3d", arena_, type_of(tensor.format), row_values,
                      tensor.heads, tensor.tokens);
  place(stored, tensor.data.handle);
  void* used = call("ggml_view_3d", arena_, stored, tensor.size, tensor.heads, tensor.tokens,
                    tensor.head_stride, tensor.token_stride, size_t{0});
  return placed_view(call("ggml_permute", arena_, placed_view(used), 0, 2, 1, 3));
}

void* GgmlGraphs::graph_of(const kva_attention& attention, void* mask) const {
  void* node =
      call("ggml_flash_attn_ext", arena_, token_major(attention.q), token_major(attention.k),
           token_major(attention.v), mask, attention.scale, 0.0F, 0.0F);
  if (const char* since_1_0 = "ggml_prec_set_acc"; dlsym(library_, since_1_0) != nullptr) {
    call<bool>(since_1_0, node, setup_.precision);
  } else {
    call<void>("ggml_flash_attn_ext_set_prec", node, setup_.precision);
  }
  place(node, attention.output.data.handle);
  if (!setup_.gpu.empty() && !call<bool>("ggml_backend_supports_op", backend_, node))
    throw std::runtime_error("ggml does not support this on " + setup_.gpu);
  void* graph = call("ggml_new_graph_custom", arena_, size_t{32}, false);
  call<void>("ggml_build_forward_expand", graph, node);
  return graph;
}

void GgmlGraphs::fetch(const kva_tensor& output) const {
  if (setup_.gpu.empty()) return;
  void* node = call("ggml_graph_node", graphs_.front(), -1);
  call<void>("ggml_backend_tensor_get", node, output.data.handle, size_t{0},
             call<size_t>("ggml_nbytes", node));
}

std::string GgmlGraphs::device_name() const {
  if (setup_.gpu.empty()) return "CPU";  // ik_llama.cpp has no devices to ask
  return call<const char*>("ggml_backend_dev_description",
                           call("ggml_backend_get_device", backend_));
}

size_t GgmlGraphs::workspace_bytes() const {
  struct Plan {
    size_t workspace_bytes;
    std::array<void*, 32> more_than_the_rest;
  };
  return call<Plan>("ggml_graph_plan", graphs_.front(), setup_.threads, nullptr).workspace_bytes;
}

void GgmlGraphs::compute() const {
  for (void* graph : graphs_) {
    if (call<ggml::Status>("ggml_backend_graph_compute", backend_, graph) !=
        ggml::Status::success) {
      throw std::runtime_error("ggml could not compute the graph");
    }
  }
}

}  // namespace kvattn::bench
