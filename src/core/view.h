// Operands after validation: every address that they can form is free of overflow.
#pragma once

#include <initializer_list>
#include <ostream>

#include "core/integers.h"
#include "formats/format.h"
#include "formats/scalars.h"

namespace kvattn {

class Device;

// What a call asks of its operands' memory.
struct Handles {
  // Planning looks at shapes alone, so it accepts operands that have no memory yet.
  bool required = true;
  kva_memory memory = KVA_MEMORY_HOST;
  bool host_too = true;
  const Device* device = nullptr;  // turns its kind of handle into an address
  bool takes_uniform_formats = false;
};

struct Shape {
  int64_t batches = 0, heads = 0, tokens = 0, size = 0;

  [[nodiscard]] int64_t rows() const { return batches * heads * tokens; }
  // Numbered through all batches.
  [[nodiscard]] Range all_tokens() const { return {0, rows() == 0 ? 0 : batches * tokens}; }
  bool operator==(const Shape&) const = default;
};
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

struct RowIndex {
  int64_t batch, head, token;
};

struct View : Shape {
  const char* name = "";
  const Format* format = nullptr;  // null if the operand is absent
  std::byte* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, token_stride = 0;
  void* handle = nullptr;  // of its buffer

  explicit operator bool() const { return format != nullptr; }
  [[nodiscard]] const Shape& shape() const { return *this; }
  [[nodiscard]] int64_t row_bytes() const { return format->row_bytes(size); }
  [[nodiscard]] std::byte* row(const RowIndex& at) const {
    return data + (at.batch * batch_stride + at.head * head_stride + at.token * token_stride);
  }
  [[nodiscard]] float scalar(const RowIndex& at) const { return read<float>(row(at)); }
};

// For some of shape.all_tokens().
template <class Visit>
void for_each_row(const Shape& shape, Range tokens, Visit visit) {
  if (tokens.empty()) return;
  for (int64_t batch = tokens.begin / shape.tokens; batch * shape.tokens < tokens.end; ++batch) {
    const Range own = tokens.shifted(-batch * shape.tokens).within({0, shape.tokens});
    for (int64_t token = own.begin; token < own.end; ++token) {
      for (int64_t head = 0; head < shape.heads; ++head) visit(RowIndex{batch, head, token});
    }
  }
}

template <class Visit>
void for_each_row(const Shape& shape, Visit visit) {
  for_each_row(shape, shape.all_tokens(), visit);
}

struct IndexView {
  const char* name = "";
  const std::byte* data = nullptr;
  int width = 0;  // in bytes; 0 if the operand is absent
  int64_t count = 0;
  void* handle = nullptr;
  bool is_elsewhere = false;  // on the host, while the other operands have a device's addresses

  explicit operator bool() const { return width != 0; }
  int64_t operator[](int64_t i) const {
    return width == 4 ? read<int32_t>(data + i * 4) : read<int64_t>(data + i * 8);
  }

  // Calls visit(entry) for some entries, in a loop that the compiler can vectorize.
  template <class Visit>
  void for_each(Range entries, Visit visit) const {
    const std::byte* const first = data;
    if (width == 4) {
      for (int64_t i = entries.begin; i < entries.end; ++i) visit(read<int32_t>(first + i * 4));
    } else {
      for (int64_t i = entries.begin; i < entries.end; ++i) visit(read<int64_t>(first + i * 8));
    }
  }
};

// All of these throw an Error that names the operand.
const Format& format_of(const char* name, kva_format number);        // of a tensor
const Format& cache_format_of(const char* name, kva_format number);  // any
int64_t checked_row_bytes(const char* name, const Format& format, int64_t values);
int64_t checked_product(const char* name, int64_t a, int64_t b);
std::byte* address_of(const char* name, const kva_buffer& buffer, Handles handles);
// `bytes` count from the buffer's offset. Passes if the size of the buffer is not known.
void require_within(const char* name, const kva_buffer& buffer, Range bytes, Handles handles);
View view_of(const char* name, const kva_tensor& tensor, Handles handles);
View optional_view_of(const char* name, const kva_tensor& tensor, Handles handles);
IndexView optional_view_of(const char* name, const kva_indices& indices, Handles handles);
// Any memory as one row, to check it for overlap.
View view_of_bytes(const char* name, const std::byte* data, int64_t bytes);

// These accept an absent operand.
void require_shape(const View& view, const Shape& shape);
void require_float(const View& view);
// One f32 for each row of `rows`.
void require_scalars(const View& view, const Shape& rows);
// No two rows share a byte.
void require_writable(const View& view);
// Refuses overlap that is certain. Two operands with gaps may be interleaved, and pass.
void require_apart(const View& output, std::initializer_list<const View*> others);
// The same, except that the output may be the very same rows as the input.
void require_same_or_apart(const View& output, const View& input);

}  // namespace kvattn
