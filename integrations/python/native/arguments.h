// Python's values as the C API's, with errors that name the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <kvattn/kvattn.hpp>

namespace kvattn::python {

namespace nb = nanobind;

[[noreturn]] void wrong_type(const char* name, nb::handle given, const char* wanted);
[[noreturn]] void wrong_value(const char* name, const std::string& complaint);

int64_t integer(const char* name, nb::handle given);
// From one integer or any iterable, arrays included.
std::vector<int64_t> integers(const char* name, nb::handle given);
float number(const char* name, nb::handle given);
kva_format format(const char* name, nb::handle given);

}  // namespace kvattn::python
