// The cases that every backend must answer within the accuracy table.
#pragma once

#include "harness/accuracy.h"

namespace kvattn::harness {

struct Family {
  const char* name;
  std::vector<Case> cases;
};

std::vector<Family> conformance_families();

// Any shape, layout, formats and options, drawn from the seed.
Case random_case(uint32_t seed);

struct Verdict {
  size_t context;  // its index
  std::string kernel;
  kva_precision precision;
  Errors errors;
  double share_of_bound;
};

// One verdict for each precision, and each context that is meant to take the case.
std::vector<Verdict> judge(const Case& spec, std::span<const kva::Context> contexts,
                           const std::vector<kva_precision>& precisions = {KVA_PRECISION_DEFAULT,
                                                                           KVA_PRECISION_EXACT});

}  // namespace kvattn::harness
