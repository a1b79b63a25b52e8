// Takes the place of apple.mm in a build that has no Metal.
#include "backends/metal/driver.h"

kvattn::metal::Driver* kvattn::metal::open_driver(std::string& why) {
  why = "this build has no Metal, which needs macOS";
  return nullptr;
}
