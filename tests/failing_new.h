// Makes operator new fail on demand, throughout the process.
#pragma once

#include <cstdint>

namespace kvattn::testing {

// While it lives, the allocation with this number fails. If it is lasting, so do all later ones.
class Shortage {
 public:
  Shortage(int64_t number, bool is_lasting);
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage();

  [[nodiscard]] static bool has_struck();
};

}  // namespace kvattn::testing
