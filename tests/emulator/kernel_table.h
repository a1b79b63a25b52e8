// To be included after one vendor's instructions and layer.
#pragma once

#include "backends/simt/kernels/all.h"
#include "group.h"

namespace kvattn::simt {
namespace {

template <Family... Families>
emulator::Kernels kernel_table() {
  return per_kernel([]<int Number>(Constant<Number>) -> emulator::Kernel {
    using Entry = KernelAt<Number>;
    if constexpr (((Entry::kFamily == Families) || ...)) {
      using Arguments = typename Entry::Arguments;
      return {[](const void* given) { Entry::Type::run(*static_cast<const Arguments*>(given)); },
              Entry::kFamily, Entry::kThreads, MatrixOf<Entry::kFamily>::Type::kLanes,
              sizeof(Arguments)};
    }
    return {};
  });
}

}  // namespace
}  // namespace kvattn::simt
