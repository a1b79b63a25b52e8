// A program that tells CMake which instruction set is the fastest for this processor.
#include <cstdio>

#include "backends/cpu/instruction_sets.h"

int main() { std::fputs(kvattn::cpu::native_instruction_set().name, stdout); }
