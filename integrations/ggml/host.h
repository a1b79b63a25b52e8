// The ggml that is already loaded in this process.
#pragma once

#include <bitset>
#include <stdexcept>
#include <string>

#include "abi.h"

namespace kvattn::ggml {

// Null if the host has no such function. Never finds the plug-in's own.
void* find_host_function(const char* name);

// Two releases in one process may number their operators differently.
bool uses_another_ggml(const Device& device);

// Converts to the pointer type that it is assigned to.
class HostFunction {
 public:
  explicit HostFunction(const char* name) : address_(find_host_function(name)) {
    if (address_ == nullptr) throw std::runtime_error(std::string("its ggml lacks ") + name);
  }
  template <class Function>
  operator Function*() const {  // NOLINT(google-explicit-constructor)
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_;
};

class Host {
 public:
  // Null if the host is not one that we can serve; the first call then says why.
  static const Host* get();

  // Whether the node is attention, or needs no work.
  [[nodiscard]] bool is_attention(const Tensor& node) const { return node.op == attention_op_; }
  [[nodiscard]] bool is_view(const Tensor& node) const {
    return node.op >= 0 && node.op < attention_op_ && view_ops_[node.op];
  }
  // The operator whose parameters are a CustomOperator.
  [[nodiscard]] int custom_op() const { return custom_op_; }
  // A graph may hold branches that are switched off, and nodes without elements.
  [[nodiscard]] bool needs_result(const Tensor& node) const;

  // Calls use(layout) with the backend's slots as this host lays them out.
  template <class Use>
  auto with_layout(Backend* backend, Use use) const {
    if (has_2d_copies_) return use(*reinterpret_cast<BackendLayout<5>*>(backend));
    return use(*reinterpret_cast<BackendLayout<3>*>(backend));
  }

  const TypeTraits* (*type_traits)(int) = HostFunction("ggml_get_type_traits");
  const char* (*type_name)(int) = HostFunction("ggml_type_name");
  int (*node_count)(Graph*) = HostFunction("ggml_graph_n_nodes");
  Tensor* (*node_at)(Graph*, int) = HostFunction("ggml_graph_node");
  BufferType* (*cpu_buffer_type)() = HostFunction("ggml_backend_cpu_buffer_type");
  bool (*is_host_memory)(BufferType*) = HostFunction("ggml_backend_buft_is_host");
  DeviceType (*device_type)(Device*) = HostFunction("ggml_backend_dev_type");
  Registry* (*registry_of)(Device*) = HostFunction("ggml_backend_dev_backend_reg");

 private:
  Host();
  void probe();

  static constexpr int kMaxOps = 256;
  bool has_2d_copies_ = find_host_function("ggml_backend_tensor_set_2d_async") != nullptr;
  int attention_op_ = 0, custom_op_ = 0;
  std::bitset<kMaxOps> view_ops_;
  int32_t compute_flag_ = 0;
};

}  // namespace kvattn::ggml
