// Encoding, decoding and rotating whole tensors in host memory. Each validates first.
#pragma once

#include <kvattn/kvattn.h>

namespace kvattn {

void encode(const kva_tensor& values, const kva_tensor& cache);
void decode(const kva_tensor& cache, const kva_tensor& values);
void rotate(kva_rotation rotation, const kva_tensor& from, const kva_tensor& to);

}  // namespace kvattn
