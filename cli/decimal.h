// CLI11 reads numbers as C does, so that 0100 is octal and 0x40 is hexadecimal.
#pragma once

#include <CLI/CLI.hpp>

namespace kvattn::cli {

// Drops leading zeros, and returns a complaint or nothing. The option itself judges a unit.
inline std::string as_decimal_integer(std::string& text) {
  const size_t first = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  const size_t end = std::min(text.find_first_not_of("0123456789", first), text.size());
  if (end == first || text.find_first_not_of(" kKmM", end) != std::string::npos)
    return "'" + text + "' is not a whole decimal number";
  text.erase(first, std::min(text.find_first_not_of('0', first), end - 1) - first);
  return {};
}

inline std::string as_decimal_fraction(const std::string& text) {
  const bool is_decimal = text.find_first_not_of("0123456789.eE+-") == std::string::npos;
  return is_decimal ? "" : "'" + text + "' is not a decimal number";
}

// For all numeric options of a command. Call it after the last has been added.
inline void read_numbers_as_decimal(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("UINT"))
      option->transform(CLI::Validator(as_decimal_integer, ""));
    if (type.starts_with("FLOAT")) option->transform(CLI::Validator(as_decimal_fraction, ""));
  }
}

}  // namespace kvattn::cli
