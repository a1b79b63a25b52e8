// Encoding, decoding and rotating whole tensors.
#pragma once

#include "core/transform.h"

namespace kvattn {

class Backend;

// Each of these validates first.
void encode(const Backend& backend, const kva_tensor& values, const kva_tensor& cache, void* queue);
void decode(const Backend& backend, const kva_tensor& cache, const kva_tensor& values, void* queue);
void rotate(const Backend& backend, kva_rotation rotation, const kva_tensor& from,
            const kva_tensor& to, void* queue);

[[noreturn]] void refuse_to_encode(const Format& format, float value, const RowIndex& at,
                                   int64_t index);

// ---- In host memory ----

void convert_plainly(const View& from, const View& to, const Transform& transform);
// Returns false, part of the way through, if a row would not stay finite.
bool store_plainly(const Storing& storing);
// Throws an Error that names the first block whose values or scale would not be finite.
void require_encodable(const View& values, const Format& format);
// The same, and then the reference encoder.
void encode_plainly(const View& values, const View& cache);

}  // namespace kvattn
