#pragma once

#include <kvattn/kvattn.h>

#include "abi.h"

namespace kvattn::ggml {

// Wraps the backends that the host's CPU device creates from now on. No other thread may be
// creating one. False, after saying why, if we cannot serve this host or these settings.
extern "C" KVA_API bool kvattn_wrap_cpu_device(Device* device);

}  // namespace kvattn::ggml
