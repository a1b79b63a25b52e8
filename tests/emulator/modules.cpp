// In place of the library's own, which loads real modules.
#include "backends/simt/modules.h"

#include "emulator.h"

kvattn::simt::Driver* kvattn::simt::load_driver(const char* vendor, std::string& /*why*/) {
  return &emulator::driver(vendor);
}
