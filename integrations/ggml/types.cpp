// Type numbers move between releases, and the two revisions of turbo3 share a name and a size.
// So a type is known by its name, its sizes, and what the host decodes from a block of ours.
#include "types.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <string_view>

namespace kvattn::ggml {
namespace {

bool decodes_alike(const TypeTraits& traits, kva_format format) {
  constexpr int kValues = 128;
  using Values = std::array<float, kValues>;
  Values ours{};
  for (int i = 0; i < kValues; ++i) ours[i] = std::sin(static_cast<float>(i * i));
  alignas(float) std::array<std::byte, sizeof(Values)> blocks{};
  const kva_tensor values = kva::tensor(ours.data(), KVA_FORMAT_F32, {.size = kValues});
  const kva_tensor cache = kva::tensor(blocks.data(), format, {.size = kValues});
  const kva::Context context;
  context.encode(values, cache);
  context.decode(cache, values);

  Values theirs{};
  traits.to_floats(blocks.data(), theirs.data(), kValues);
  // The host's compiler may have fused a multiplication and an addition.
  return std::ranges::equal(ours, theirs, [](float a, float b) { return std::abs(a - b) < 1e-5F; });
}

kva_format identify(const TypeTraits& traits) {
  for (const kva_format format : kva::formats()) {
    const kva_format_info info = kva::describe(format);
    if (std::string_view(info.name).starts_with(traits.name) &&
        info.block_values == traits.block_values &&
        info.block_bytes == static_cast<int64_t>(traits.block_bytes) &&
        (format == KVA_FORMAT_F32 ||
         (traits.to_floats != nullptr && decodes_alike(traits, format)))) {
      return format;
    }
  }
  return -1;
}

}  // namespace

kva_format format_of(const Host& host, int type) {
  // Filled as types turn up: ggml does not say how many it has, and aborts on one too many.
  static std::array<std::atomic<kva_format>, 1024> known{};
  std::atomic<kva_format>& format = known.at(type);
  if (format == 0) format = identify(*host.type_traits(type));
  if (format < 0) {
    throw std::runtime_error(std::string("type ") + host.type_name(type) +
                             " is not a format that kvattn reads");
  }
  return format;
}

}  // namespace kvattn::ggml
