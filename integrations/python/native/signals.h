// Work without the GIL, during which Python's signal handlers still run.
//
// Python runs them only on its main thread, and only with the GIL. So a long call there takes the
// GIL back at intervals. If a handler raises, as Ctrl-C's does, the call ends with that exception.
#pragma once

#include <chrono>
#include <mutex>

#include "arguments.h"

namespace kvattn::python {

// Call it once, as the module is imported.
void find_main_thread();

// Releases the GIL for its lifetime.
class ReleasedGil {
 public:
  static constexpr std::chrono::milliseconds kSignalInterval{100};

  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

  // Sets the launch's callback, if this thread is the one that handles signals.
  void check_signals_during(kva_launch& launch);

  // Throws as a cancelled call does, if a handler raises before the mutex is free.
  template <class Mutex>
  [[nodiscard]] std::unique_lock<Mutex> lock(Mutex& mutex) {
    std::unique_lock guard(mutex, std::try_to_lock);
    while (!guard.owns_lock() && !guard.try_lock_for(kSignalInterval)) {
      if (is_main_thread() && handler_raises()) throw kva::Error(KVA_CANCELLED, "interrupted");
    }
    return guard;
  }

 private:
  static bool is_main_thread();
  // Runs the handlers of pending signals. An exception stays set in the thread's state.
  bool handler_raises();
  bool poll();

  PyThreadState* state_;
  std::chrono::nanoseconds next_check_{0};
};

// Returns work(released_gil).
template <class Work>
auto without_gil(Work&& work) {
  try {
    ReleasedGil released;
    return work(released);
  } catch (const kva::Error& error) {
    if (error.status() == KVA_CANCELLED) throw nb::python_error();
    throw;
  }
}

}  // namespace kvattn::python
