#pragma once

#include <kvattn/kvattn.hpp>

#include "host.h"

namespace kvattn::ggml {

// Our format for one of the host's types. Throws if there is none.
kva_format format_of(const Host& host, int type);

}  // namespace kvattn::ggml
