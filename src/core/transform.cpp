#include "core/transform.h"

#include "formats/codec.h"

namespace kvattn {

void Transform::apply(Range columns, int64_t given, float* values) const {
  const int64_t count = std::clamp<int64_t>(given - columns.begin, 0, columns.size());
  std::fill(values + count, values + columns.size(), 0.0F);
  rotate_runs(values, columns.size(), rotation, direction);
}

bool stays_finite(const Format& format, const float* values, int64_t count) {
  if (format.is_uniform()) {  // whose scale is hardly ever above the greatest value
    return std::all_of(values, values + count,
                       [](float value) { return std::abs(value) <= 32768; });
  }
  for (const float* block = values; block < values + count; block += format.block_values) {
    if (format.is_float() ? magnitude_rank(*block) >= overflow_bits(format) << 1
                          : !is_encodable(format, block)) {
      return false;
    }
  }
  return true;
}

}  // namespace kvattn
