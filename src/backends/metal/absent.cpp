// Takes the place of apple.mm in a build that has no Metal.
#include "backends/metal/driver.h"
#include "common/left_out.h"

kvattn::metal::Driver* kvattn::metal::open_driver(std::string& why) {
  why = left_out("Metal");
  return nullptr;
}
