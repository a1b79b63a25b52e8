// Encoding, decoding and rotating whole tensors.
#pragma once

#include "core/cancellation.h"
#include "core/transform.h"

namespace kvattn {

class Backend;

// Each of these validates first.
void encode(const Backend& backend, const kva_tensor& values, const kva_tensor& cache,
            const RowLaunch& how);
void decode(const Backend& backend, const kva_tensor& cache, const kva_tensor& values,
            const RowLaunch& how);
void rotate(const Backend& backend, kva_rotation rotation, const kva_tensor& from,
            const kva_tensor& to, const RowLaunch& how);

[[noreturn]] void refuse_to_encode(const Format& format, float value, const RowIndex& at,
                                   int64_t index);

// ---- In host memory ----

// With the reference encoders. Writes nothing if a value is refused.
void convert_plainly(const View& from, const View& to, const Transform& transform,
                     const RowLaunch& how);
bool is_within_bounds(const Bounded& bounded, const Cancellation& cancellation);
void store_plainly(const Storing& storing, const Cancellation& cancellation);
// Throws an Error that names the first block whose values or scale would not be finite.
void require_encodable(const View& values, const Transform& transform, const Format& format,
                       const Cancellation& cancellation);

}  // namespace kvattn
