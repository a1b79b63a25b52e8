// The order in which `kvattn check` takes its cases, such that stopping early leaves a fair sample.
#pragma once

#include <span>
#include <vector>

#include "harness/conformance.h"

namespace kvattn::cli {

struct CaseIndex {
  size_t family, within_family;
};

// Every case once, and always in the same order. Neighbours in a family's list differ in one
// respect only, so cases that follow each other here lie far apart there. With `interleaved`,
// all families advance at the same relative pace, and otherwise each ends before the next begins.
std::vector<CaseIndex> case_order(std::span<const harness::Family> families, bool interleaved);

}  // namespace kvattn::cli
