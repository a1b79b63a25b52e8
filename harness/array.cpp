#include "harness/array.h"

namespace kvattn::harness {

const kva::Context& reference() {
  static const kva::Context context([] {
    auto options = kva::make<kva_context_options>();
    options.backend = KVA_BACKEND_REFERENCE;
    return options;
  }());
  return context;
}

kva::Shape shape_of(const kva_tensor& tensor) {
  return {tensor.batches, tensor.heads, tensor.tokens, tensor.size};
}

int64_t offset_of(const kva_tensor& tensor, const Index& at) {
  return at.batch * tensor.batch_stride + at.head * tensor.head_stride +
         at.token * tensor.token_stride;
}

std::byte* row_of(const kva_tensor& tensor, const Index& at) {
  return static_cast<std::byte*>(tensor.data.handle) + tensor.data.offset + offset_of(tensor, at);
}

kva_tensor token_range(kva_tensor tensor, int64_t first, int64_t count) {
  tensor.data.offset += offset_of(tensor, {.token = first});
  tensor.tokens = count;
  return tensor;
}

void fill(const kva_tensor& tensor, const Generator& generate) {
  std::vector<float> row(tensor.size);
  const kva_tensor from = kva::tensor(row.data(), KVA_FORMAT_F32, {.size = tensor.size});
  for (Index at; at.batch < tensor.batches; ++at.batch) {
    for (at.head = 0; at.head < tensor.heads; ++at.head) {
      for (at.token = 0; at.token < tensor.tokens; ++at.token) {
        for (at.i = 0; at.i < tensor.size; ++at.i) row[at.i] = generate(at);
        reference().encode(from,
                           kva::tensor(row_of(tensor, at), tensor.format, {.size = tensor.size}));
      }
    }
  }
}

std::vector<float> values_of(const kva_tensor& tensor) {
  std::vector<float> values(tensor.batches * tensor.heads * tensor.tokens * tensor.size);
  reference().decode(tensor,
                     kva::tensor(values.data(), KVA_FORMAT_F32, shape_of(tensor), KVA_HEAD_MAJOR));
  return values;
}

Array::Array(kva_format format, const kva::Shape& shape, kva_layout layout, int64_t gap)
    : tensor_(kva::tensor(nullptr, format, shape, layout)) {
  const int64_t row = kva::row_bytes(format, shape.size);
  if (row == 0) return;
  for (int64_t* stride : {&tensor_.batch_stride, &tensor_.head_stride, &tensor_.token_stride}) {
    *stride += *stride / row * gap;
  }
  size_ = shape.batches * shape.heads * shape.tokens * (row + gap);
  lines_.resize((size_ + sizeof(Line) - 1) / sizeof(Line));
}

kva_tensor Array::tensor() const {
  kva_tensor tensor = tensor_;
  tensor.data.handle = const_cast<Line*>(lines_.data());
  return tensor;
}

}  // namespace kvattn::harness
