#pragma once

#include <kvattn/kvattn.h>

namespace kvattn {

// Validates and merges finished results that lie in host memory.
void merge(const kva_partials& partials);

}  // namespace kvattn
