// Ollama has ggml linked in, where a preloaded plug-in cannot replace a function. But it loads its
// CPU backend as a library, and after that whatever GGML_BACKEND_PATH names. So the plug-in names
// itself there, and wraps the CPU's device when it is asked for devices of its own.
#pragma once

#include "abi.h"

namespace kvattn::ggml {

bool is_in_ollama();
// In place of ggml_backend_init. Gives an entry without devices, since null would be logged as an
// error.
Registry* wrap_ollama();

}  // namespace kvattn::ggml
