// Entry points that describe formats and tensors. None needs a context.
#include <cmath>

#include "api/boundary.h"
#include "common/choice.h"
#include "core/view.h"
#include "formats/rotation.h"

using namespace kvattn;

int32_t kva_format_count() { return kTensorFormats; }

kva_status kva_format_describe(kva_format format, kva_format_info* info) {
  return guarded([&] {
    const Format& known = cache_format_of("the call", format);
    write_sized("info", info,
                {.name = known.name,
                 .block_values = known.block_values,
                 .block_bytes = known.block_bytes(),
                 .rotation_values = known.encoding == Encoding::rotated ? kRotationValues : 0,
                 .header_bytes = known.header_bytes()});
  });
}

kva_status kva_format_from_name(const char* name, kva_format* format) {
  return guarded([&] {
    Choices names;
    for (const Format* known : kFormats) names.emplace_back(known->name);
    non_null("format", format) =
        kFormats[choose("the format", &non_null("name", name), names)]->number();
  });
}

kva_status kva_row_bytes(kva_format format, int64_t values, int64_t* bytes) {
  return guarded([&] {
    non_null("bytes", bytes) =
        checked_row_bytes("the row", cache_format_of("the row", format), values);
  });
}

kva_status kva_tensor_init(kva_tensor* tensor, const void* data, kva_format format,
                           kva_layout layout, int64_t batches, int64_t heads, int64_t tokens,
                           int64_t size) {
  return guarded([&] {
    const char* name = "the tensor";
    require_known(layout, KVA_TOKEN_MAJOR, KVA_HEAD_MAJOR, "layout is ", layout,
                  "; use KVA_TOKEN_MAJOR or KVA_HEAD_MAJOR");
    const bool by_token = layout == KVA_TOKEN_MAJOR;
    const int64_t inner = checked_row_bytes(name, format_of(name, format), size);
    const int64_t outer = checked_product(name, inner, by_token ? heads : tokens);
    const kva_tensor result{
        .data = {KVA_MEMORY_HOST, const_cast<void*>(data), 0},
        .format = format,
        .batches = batches,
        .heads = heads,
        .tokens = tokens,
        .size = size,
        .batch_stride = checked_product(name, outer, by_token ? tokens : heads),
        .head_stride = by_token ? inner : outer,
        .token_stride = by_token ? outer : inner,
    };
    view_of(name, result, {.required = false});
    non_null("tensor", tensor) = result;
  });
}

float kva_usual_scale(int64_t head_size) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(head_size)));
}
