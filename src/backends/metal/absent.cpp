// Takes the place of apple.mm in a build that has no Metal.
#include "backends/metal/driver.h"
#include "common/left_out.h"

kvattn::metal::Driver* kvattn::metal::open_driver(std::string& why) {
  why = "this build has no Metal" KVATTN_SEE_INFO;
  return nullptr;
}
