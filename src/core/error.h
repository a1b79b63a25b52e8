// Failures travel as exceptions inside the library and become statuses at its edge.
#pragma once

#include <kvattn/kvattn.h>

#include <sstream>
#include <stdexcept>

namespace kvattn {

struct Error : std::runtime_error {
  Error(kva_status code, const std::string& message) : std::runtime_error(message), status(code) {}
  kva_status status;
};

// NOLINTBEGIN(performance-unnecessary-value-param): by reference, each length of literal would make
// an instance of its own.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(kva_status status, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// The message names the argument, its value and the rule. It is only built on failure.
template <class... Parts>
void require(bool holds, Parts... parts) {
  if (!holds) fail(KVA_INVALID_ARGUMENT, parts...);
}
// NOLINTEND(performance-unnecessary-value-param)

// For an enum with values from `first` to `last`. A greater one may come from a later header.
template <class... Parts>
void require_known(int64_t value, int64_t first, int64_t last, Parts... parts) {
  require(value >= first, parts...);
  if (value > last) fail(KVA_UNSUPPORTED, parts...);
}

}  // namespace kvattn
