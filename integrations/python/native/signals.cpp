#include "signals.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <ctime>
#include <thread>

namespace kvattn::python {
namespace {

std::atomic<std::thread::id> main_thread;

void note_main_thread() { main_thread = std::this_thread::get_id(); }

// The library polls for every tile, so the clock must be cheap. It need not be fine.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void find_main_thread() {
  // Any thread may import the module, but only the main one runs pending calls.
  note_main_thread();
  const auto note = [](void* /*unused*/) {
    note_main_thread();
    return 0;
  };
  Py_AddPendingCall(note, nullptr);
  pthread_atfork(nullptr, nullptr, note_main_thread);
}

bool ReleasedGil::is_main_thread() { return main_thread == std::this_thread::get_id(); }

void ReleasedGil::check_signals_during(kva_launch& launch) {
  if (!is_main_thread()) return;
  launch.cancelled_user = this;
  launch.cancelled = [](void* self) -> int32_t {
    return static_cast<ReleasedGil*>(self)->poll() ? 1 : 0;
  };
}

bool ReleasedGil::poll() {
  const std::chrono::nanoseconds now = coarse_time();
  if (next_check_.count() == 0) next_check_ = now + kSignalInterval;
  if (now < next_check_) return false;
  const bool raised = handler_raises();
  next_check_ = coarse_time() + kSignalInterval;
  return raised;
}

bool ReleasedGil::handler_raises() {
  // Kernels flush subnormals. A handler must neither inherit that nor change it for them.
  std::fenv_t kernels_mode{};
  std::fegetenv(&kernels_mode);
  std::fesetenv(FE_DFL_ENV);
  PyEval_RestoreThread(state_);
  const bool raised = PyErr_CheckSignals() != 0;
  state_ = PyEval_SaveThread();
  std::fesetenv(&kernels_mode);
  return raised;
}

}  // namespace kvattn::python
