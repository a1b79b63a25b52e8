// In place of the library's own, which open real devices.
#include "backends/simt/modules.h"

#include "emulator.h"

kvattn::simt::Driver* kvattn::simt::load_driver(const char* vendor, std::string& /*why*/) {
  return &emulator::driver(vendor);
}

kvattn::metal::Driver* kvattn::metal::open_driver(std::string& /*why*/) {
  return &emulator::metal_driver();
}
