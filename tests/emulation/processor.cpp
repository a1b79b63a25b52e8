// Stands in for the real detection in the library whose wide kernels are emulated.
#include "backends/cpu/processor.h"

namespace kvattn::cpu {

unsigned processor_features() { return ~0U; }
std::string processor_name() { return "emulated"; }

}  // namespace kvattn::cpu
