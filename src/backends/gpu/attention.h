// Cuts attention into launches, and issues them.
#pragma once

#include "backends/gpu/gpu.h"
#include "core/backend.h"

namespace kvattn::gpu {

inline constexpr int64_t kMaxSize = 576;
// With no more rows to a group of heads than this, the limit is memory.
inline constexpr int64_t kMaxDecodeRows = 16;
// With fewer keys, a split of most kernels would spend more time on Q and its results than on them.
inline constexpr int64_t kLeastSplitKeys = 256;
inline constexpr int64_t kMaxWorkspaceBytes = 16 << 20;

// What one multiprocessor does in a launch: some tens of milliseconds, far below any watchdog.
inline constexpr int64_t kUnitMatrixOperations = int64_t{1} << 35;
inline constexpr int64_t kUnitPlainOperations = int64_t{1} << 32;

// An attention kernel on one device.
struct AttentionKernel {
  int number;        // for Gpu::launch
  const char* name;  // such as "prefill-128x64", for rows and keys
  const char* key_arithmetic;
  const char* value_arithmetic;
  bool is_decode;
  int rows, keys, size;  // of a tile
  int span;              // the most keys that a group takes in one launch
  int64_t least_split_keys = kLeastSplitKeys;
  int64_t resident_groups;  // how many the whole device runs at once
  int64_t launch_operations;
};

// Throws if no GPU kernel can take the call.
void require_supported(const View& rows);
void require_supported(const Problem& problem);

Plan plan_attention(const Gpu& gpu, const Problem& problem, const AttentionKernel& kernel);
Outcome launch_attention(const Gpu& gpu, const Problem& problem, const Plan& plan,
                         const Execution& how);

}  // namespace kvattn::gpu
