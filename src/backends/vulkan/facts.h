// What the choice of a kernel needs to know about a device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvattn::vulkan {

// Of a product of f16 matrices that sums in f32.
struct MatrixShape {
  int rows, columns, depth;
};

struct DeviceFacts {
  std::string name;
  std::string unavailable;  // empty if kvattn can use it
  std::string identity;     // changes with the driver
  int rank = 0;             // discrete GPUs have the lowest
  bool is_software = false;
  int units = 1;  // multiprocessors; a guess where the driver does not say

  int subgroup = 0;  // the size that attention runs with
  bool sets_subgroup = false;
  int max_threads = 0, shared_bytes = 0;
  int64_t max_groups = 0, max_allocation = 0;

  std::optional<MatrixShape> matrix;
  bool has_fast_matrix = false;
  bool has_dot = false, has_fast_dot = false;
  bool can_preserve_halves = false;  // subnormal ones, and only in a shader that asks for it
  bool rounds_widths_alike = false;  // a shader cannot give f16 a rounding mode that f32 lacks
  int64_t import_alignment = 0;      // 0 if it cannot import host memory
};

}  // namespace kvattn::vulkan
