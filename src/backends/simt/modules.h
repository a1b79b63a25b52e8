// Finds a vendor's Driver. Apart, so that tests can put an emulator in its place.
#pragma once

#include <string>

#include "backends/simt/driver.h"

namespace kvattn::simt {

// Null if there is none; `why` then says why.
Driver* load_driver(const char* vendor, std::string& why);

}  // namespace kvattn::simt
