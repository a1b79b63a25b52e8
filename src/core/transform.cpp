#include "core/transform.h"

#include "formats/codec.h"

namespace kvattn {
namespace {

template <int Width>
void rotate_all(float* values, int64_t count, Direction direction) {
  for (int64_t first = 0; first < count; first += Width) rotate<Width>(values + first, direction);
}

}  // namespace

void Transform::apply(int64_t head, Range columns, int64_t given, float* values) const {
  const int64_t count = std::clamp<int64_t>(given - columns.begin, 0, columns.size());
  if (centre) {
    const std::byte* row = centre.row({0, head, 0}) + columns.begin * sizeof(float);
    for (int64_t i = 0; i < count; ++i) values[i] -= read<float>(row + i * sizeof(float));
  }
  std::fill(values + count, values + columns.size(), 0.0F);
  if (rotation == 32) rotate_all<32>(values, columns.size(), direction);
  if (rotation == 64) rotate_all<64>(values, columns.size(), direction);
  if (rotation == 128) rotate_all<128>(values, columns.size(), direction);
}

bool stays_finite(const Format& format, const float* values, int64_t count) {
  for (const float* block = values; block < values + count; block += format.block_values) {
    if (format.is_float() ? magnitude_rank(*block) >= overflow_bits(format) << 1
                          : !is_encodable(format, block)) {
      return false;
    }
  }
  return true;
}

}  // namespace kvattn
