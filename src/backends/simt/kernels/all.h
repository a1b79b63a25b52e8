// The kernels by number. Each is a type with Arguments and run().
#pragma once

#include <tuple>

#include "backends/simt/kernels/attention.h"
#include "backends/simt/kernels/check.h"
#include "backends/simt/kernels/convert.h"

namespace kvattn::simt {
namespace {

template <int Number>
struct KernelAt {
  static constexpr Family kFamily = kTilings[Number].family;
  static constexpr int kThreads = kTilings[Number].threads(), kSize = kTilings[Number].size;
  using Arguments = AttentionArguments;
  using Type = Attention<Number>;
};

template <int Number>
requires(Number >= kFirstUtility) struct KernelAt<Number> {
  static constexpr Family kFamily = Family::tiled;
  static constexpr int kThreads = kUtilityThreads, kSize = 0;
  using Type = std::tuple_element_t<Number - kFirstUtility,
                                    std::tuple<MergeSplits, MergeParts, Check, Convert>>;
  using Arguments = typename Type::Arguments;
};

// A table with make(Constant<number>) for each kernel.
template <class Make>
auto per_kernel(Make make) {
  return [&]<int... Number>(std::integer_sequence<int, Number...>) {
    return std::array{make(Constant<Number>{})...};
  }
  (std::make_integer_sequence<int, kKernelCount>{});
}

}  // namespace
}  // namespace kvattn::simt
