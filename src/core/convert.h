// Encoding, decoding and rotating whole tensors in host memory.
#pragma once

#include "core/view.h"

namespace kvattn {

class Backend;

// Each of these validates first.
void encode(const Backend& backend, const kva_tensor& values, const kva_tensor& cache);
void decode(const kva_tensor& cache, const kva_tensor& values);
void rotate(kva_rotation rotation, const kva_tensor& from, const kva_tensor& to);

// Throws an Error that names the first block whose values or scale would not be finite.
void require_encodable(const View& values, const Format& format);
// The same, and then the reference encoder.
void encode_plainly(const View& values, const View& cache);

}  // namespace kvattn
