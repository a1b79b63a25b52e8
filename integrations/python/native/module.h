#pragma once

#include "arguments.h"

namespace kvattn::python {

// An argument that may be anything, None included, and is checked with a better message later.
inline auto any() { return nb::arg().none(); }

void allow_exit_during_calls();
void add_operations(nb::module_& module);
void add_cache(nb::module_& module);

}  // namespace kvattn::python
