#include "arguments.h"

#include <nanobind/stl/string.h>

namespace kvattn::python {

void wrong_type(const char* name, nb::handle given, const char* wanted) {
  const std::string type = nb::inst_name(given).c_str();
  throw nb::type_error((name + (" has type " + type) + "; it must be " + wanted).c_str());
}

void wrong_value(const char* name, const std::string& complaint) {
  throw nb::value_error((name + (" " + complaint)).c_str());
}

int64_t integer(const char* name, nb::handle given) {
  const nb::object whole = nb::steal(PyNumber_Index(given.ptr()));
  if (!whole.is_valid()) {
    PyErr_Clear();
    wrong_type(name, given, "an integer");
  }
  int64_t result = 0;
  if (!nb::try_cast(whole, result)) wrong_value(name, "does not fit 64 bits");
  return result;
}

std::vector<int64_t> integers(const char* name, nb::handle given) {
  // One transfer, if it is on a GPU.
  const nb::object entries = nb::hasattr(given, "tolist") ? given.attr("tolist")() : borrow(given);
  if (PyIndex_Check(entries.ptr()) != 0) return {integer(name, entries)};
  if (!nb::isinstance<nb::iterable>(entries)) wrong_type(name, given, "a list of integers");
  const std::string entry_name = std::string("an entry of ") + name;
  std::vector<int64_t> result;
  for (const nb::handle entry : entries) result.push_back(integer(entry_name.c_str(), entry));
  return result;
}

float number(const char* name, nb::handle given) {
  double result = 0;
  if (!nb::try_cast(given, result)) wrong_type(name, given, "a number");
  return static_cast<float>(result);
}

kva_format format(const char* name, nb::handle given) {
  std::string text;
  if (!nb::try_cast(given, text)) wrong_type(name, given, "a name such as 'q8_0'");
  if (text.find('\0') != std::string::npos) wrong_value(name, "holds a null character");
  return kva::format_named(text);
}

}  // namespace kvattn::python
