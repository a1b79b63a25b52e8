// llama.cpp casts f32 K and V to f16 ahead of attention. The scheduler lets a backend optimize its
// part of a graph before anything is allocated, and there we turn each such cast into a view. So it
// takes neither time nor memory, and casts for other backends stay as they are.
#pragma once

#include "host.h"

namespace kvattn::ggml {

// Gives a CPU backend that is not yet in use `optimize`, which must call remove_casts. Where the
// host does not allow it, says so and leaves the backend as it was.
void remove_casts_on(const Host& host, Backend* backend, OptimizeGraph optimize);
// Also does what the backend did before.
void remove_casts(Backend* backend, Graph* graph, void* options);

}  // namespace kvattn::ggml
