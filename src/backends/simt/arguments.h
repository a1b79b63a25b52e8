// The arguments of the CUDA and HIP kernels, and the kernels' numbers.
#pragma once

#include "backends/gpu/arguments.h"
#include "backends/simt/tilings.h"

namespace kvattn::simt {

// NOLINTBEGIN(misc-unused-using-decls): the kernels use them.
using gpu::BlockShape, gpu::Cache, gpu::Codec, gpu::Destination, gpu::Fault, gpu::Indices;
using gpu::CheckArguments, gpu::ConvertArguments, gpu::MergePartsArguments;
using gpu::Items, gpu::Operand, gpu::Refusal, gpu::RowRange, gpu::Sequences;
using gpu::kSlotHeader, gpu::kUnit, gpu::kUtilityThreads, gpu::MergeSplitsArguments;
// NOLINTEND(misc-unused-using-decls)

// The shared memory that cache rows are copied to; see kernels/staging.h.
struct StagingShape {
  int buffers;  // of a tile each
  int row_bytes;
};

struct AttentionArguments : gpu::AttentionArguments {
  StagingShape staging;
};

// First the tilings, then the utilities in their order.
inline constexpr int kFirstUtility = kTilings.size();
inline constexpr int kKernelCount = kFirstUtility + gpu::kUtilityCount;

}  // namespace kvattn::simt
