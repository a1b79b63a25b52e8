// Lets the interpreter exit while a daemon thread is in a call.
//
// Before 3.14, Python ends a thread that asks for the GIL during finalization with pthread_exit.
// glibc then unwinds its stack, and the first noexcept frame calls std::terminate. A call has such
// frames not only here, but also in the PyTorch methods that it uses, such as new_empty. So the
// remedy is a terminate handler that leaves the thread asleep, as Python itself does from 3.14 on.
#include <unistd.h>

#include <exception>
#include <thread>

#include "module.h"

namespace kvattn::python {
namespace {

std::terminate_handler previous_handler = nullptr;
std::thread::id finalizing_thread;

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

[[noreturn]] void sleep_or_terminate() {
  // The unwinding of pthread_exit is no C++ exception.
  const bool is_ended_by_python = is_finalizing() && std::current_exception() == nullptr &&
                                  std::this_thread::get_id() != finalizing_thread;
  if (!is_ended_by_python) {
    previous_handler();
    std::abort();
  }
  for (;;) pause();
}

void install_handler() {
  finalizing_thread = std::this_thread::get_id();
  if (std::get_terminate() != sleep_or_terminate)
    previous_handler = std::set_terminate(sleep_or_terminate);
}

}  // namespace

void allow_exit_during_calls() {
  nb::set_leak_warnings(false);  // such a thread never releases what it holds
  if constexpr (PY_VERSION_HEX < 0x030E0000)
    nb::module_::import_("atexit").attr("register")(nb::cpp_function(install_handler));
}

}  // namespace kvattn::python
