#include <algorithm>

#include "fuzz.h"

namespace kvattn::fuzz {
namespace {

constexpr int64_t kMostBytes = 1 << 20;
constexpr int64_t kMostExtent = 1 << 12;

bool is_modest(int64_t extent) { return extent >= 0 && extent <= kMostExtent; }

}  // namespace

Operand::Operand(Input& input, kva_format format, const kva::Shape& shape, Use use)
    : tensor{.format = static_cast<kva_format>(input.mostly(format)),
             .batches = input.mostly(shape.batches),
             .heads = input.mostly(shape.heads),
             .tokens = input.mostly(shape.tokens),
             .size = input.mostly(shape.size)} {
  using Axis = std::pair<int64_t, int64_t*>;
  std::array axes{Axis{tensor.heads, &tensor.head_stride},
                  Axis{tensor.tokens, &tensor.token_stride},
                  Axis{tensor.batches, &tensor.batch_stride}};
  std::swap(axes[0], axes[input.between(0, 2)]);
  std::swap(axes[1], axes[input.between(1, 2)]);
  int64_t span = 0;
  if (kva_row_bytes(tensor.format, tensor.size, &span) != KVA_OK || !is_modest(tensor.size)) return;

  int64_t first = input.any_of({0, 0, 1, 2, 4, 18});
  int64_t end = first + span;
  for (const auto& [extent, stride] : axes) {
    *stride = input.mostly(span + input.any_of({0, 0, 0, 1, 6, 64}));
    if (!is_modest(extent) || *stride < 0 || *stride > kMostBytes) return;
    // Rows that overlap in part would have bytes that no generator chose.
    if (use == Use::read && (*stride < span || input.one_in(12))) *stride = 0;
    const int64_t reach = std::max<int64_t>(extent - 1, 0) * *stride;
    span += reach;
    end += reach;
    if (!input.one_in(6)) continue;
    *stride = -*stride;
    first += reach;
  }
  if (end > kMostBytes || tensor.batches * tensor.heads * tensor.tokens * tensor.size > kMostBytes)
    return;
  bytes.assign(end, std::byte{0x55});
  tensor.data = {.handle = bytes.data(), .offset = first};
}

void Operand::fill(const Generator& generate) const {
  if (!bytes.empty()) harness::fill(tensor, generate);
}

void Operand::scramble(Input& input, bool is_moderate) const {
  if (bytes.empty()) return;
  const kva_format_info format = kva::describe(tensor.format);
  const int64_t blocks = tensor.size / format.block_values;
  for (int64_t n = 0; n < tensor.batches * tensor.heads * tensor.tokens * blocks; ++n) {
    const int64_t row = n / blocks;
    std::byte* block = row_of(tensor, {row / tensor.tokens / tensor.heads,
                                       row / tensor.tokens % tensor.heads, row % tensor.tokens}) +
                       n % blocks * format.block_bytes;
    const kva_tensor alone = kva::tensor(block, tensor.format, {.size = format.block_values});
    do {
      std::generate_n(block, format.block_bytes,
                      [&] { return static_cast<std::byte>(input.engine()); });
    } while (is_moderate && greatest_magnitude(values_of(alone)) > 1e7);
  }
}

std::vector<float> Operand::values() const {
  return bytes.empty() ? std::vector<float>() : values_of(tensor);
}

double greatest_magnitude(std::span<const float> values) {
  double greatest = 0;
  for (const float value : values)
    greatest = std::isnan(value) ? INFINITY : std::max<double>(greatest, std::abs(value));
  return greatest;
}

}  // namespace kvattn::fuzz
