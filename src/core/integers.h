#pragma once

#include <algorithm>
#include <cstdint>

namespace kvattn {

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
constexpr int64_t round_down(int64_t value, int64_t step) { return value / step * step; }

// From `begin` up to, but without, `end`.
struct Range {
  int64_t begin = 0, end = 0;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr int64_t size() const { return end - begin; }
  [[nodiscard]] constexpr Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The least range that holds both.
  [[nodiscard]] constexpr Range joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  [[nodiscard]] constexpr Range shifted(int64_t by) const { return {begin + by, end + by}; }
  constexpr bool operator==(const Range&) const = default;
};

// The piece at `index` when `total` is cut into pieces of `step`.
constexpr Range piece(int64_t index, int64_t step, int64_t total) {
  return {index * step, std::min((index + 1) * step, total)};
}

}  // namespace kvattn
