// The library's own threads: OpenMP's, or a pool in a build without it.
#pragma once

namespace kvattn::cpu {

using ThreadTask = void (*)(void* argument, int worker);

// Calls task(argument, 0) on this thread, and offers the numbers from 1 to workers - 1 to others.
// Any of those may go untaken. Returns when every call has.
void run_on_threads(int workers, ThreadTask task, void* argument);

int default_threads();

}  // namespace kvattn::cpu
