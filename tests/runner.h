// Runs a program's tests, and fails a run that did not test what it was meant to.
#pragma once

#include <kvattn/kvattn.hpp>

#include <string>

namespace kvattn::testing {

// Beside GoogleTest's flags, which must have been taken out already, it takes:
//
//   --tests=N       At least so many tests must pass without a skip. The default is 1.
//   --kernel=GLOB   The answer of such a kernel must be judged, as in "cpu avx2 decode * on *".
//                   The device's name comes after "on". It may be given many times.
//   --if-set=NAME   Ends with status 77 if this processor or build lacks that instruction set.
//
// Each pattern of the filter must also match a test that passes.
int run_tests(int argc, char** argv);

// For --kernel: this kernel's answer has been compared with the right one.
void note_judged(const kva::Context& context, const std::string& kernel);

}  // namespace kvattn::testing
