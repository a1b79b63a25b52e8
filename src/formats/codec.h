// The reference encoders and decoders. Each rounds once per written operation, so that its bytes
// are ggml's; the build turns off fused multiply-add for that reason.
#pragma once

#include "formats/format.h"

namespace kvattn {

// `count` is a whole number of blocks.
void decode_row(const Format& format, const std::byte* row, int64_t count, float* values);
// For a block format, every block must be encodable.
void encode_row(const Format& format, const float* values, int64_t count, std::byte* row);

// Whether one block's values are finite and give a finite scale and minimum.
bool is_encodable(const Format& format, const float* block);

}  // namespace kvattn
