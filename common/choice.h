// Names as people type them, for the library, the plug-in and the command alike.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace kvattn {

using Choices = std::vector<std::string_view>;

struct UnknownChoice : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

// Letters to insert, delete or replace, whatever their case.
inline size_t edit_distance(std::string_view from, std::string_view to) {
  const auto lower = [](char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
  };
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (lower(letter) == lower(to[i - 1]) ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// The index of `given`, in any letter case. `what` names it in the message if there is none.
inline size_t choose(std::string_view what, std::string_view given, const Choices& choices) {
  constexpr size_t kLongestQuote = 64;
  if (const auto same = std::ranges::find(choices, given); same != choices.end())
    return same - choices.begin();
  given = given.substr(0, kLongestQuote);
  const auto distance = [&](std::string_view choice) { return edit_distance(given, choice); };
  const auto nearest = std::ranges::min_element(choices, {}, distance);
  if (distance(*nearest) == 0) return nearest - choices.begin();

  std::string message = std::string(what).append(" is '").append(given).append("'");
  if (2 * distance(*nearest) <= std::max(nearest->size(), given.size()) + 1)
    message.append(" (did you mean ").append(*nearest).append("?)");
  for (const std::string_view& choice : choices)
    message.append(&choice == choices.data() ? "; choose from " : ", ").append(choice);
  throw UnknownChoice(message);
}

// Empty if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// The first choice is the default.
inline size_t choose_by_variable(const char* name, const Choices& choices) {
  return variable(name).empty() ? 0 : choose(name, variable(name), choices);
}

inline bool is_switched_on(const char* name) {
  return choose_by_variable(name, {"0", "1", "off", "on", "no", "yes", "false", "true"}) % 2 == 1;
}

}  // namespace kvattn
