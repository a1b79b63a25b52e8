// A tensor that owns its memory.
#pragma once

#include <kvattn/kvattn.hpp>

#include <array>
#include <functional>
#include <span>

namespace kvattn::harness {

struct Index {
  int64_t batch = 0, head = 0, token = 0, i = 0;
};

using Generator = std::function<float(const Index&)>;

// The float64 backend.
const kva::Context& reference();

kva::Shape shape_of(const kva_tensor& tensor);
// From the first row.
int64_t offset_of(const kva_tensor& tensor, const Index& at);
std::byte* row_of(const kva_tensor& tensor, const Index& at);
// Some of a tensor's tokens.
kva_tensor token_range(kva_tensor tensor, int64_t first, int64_t count);

void fill(const kva_tensor& tensor, const Generator& generate);
// Decoded, in the order [batch][head][token][size].
std::vector<float> values_of(const kva_tensor& tensor);

class Array {
 public:
  Array() = default;
  // Zeroed, with `gap` unused bytes after each row. It starts on a cache line, as ggml's do.
  Array(kva_format format, const kva::Shape& shape, kva_layout layout = KVA_TOKEN_MAJOR,
        int64_t gap = 0);

  // Zeroed, and so absent, for a default Array.
  [[nodiscard]] kva_tensor tensor() const;
  [[nodiscard]] std::span<std::byte> bytes() {
    return {reinterpret_cast<std::byte*>(lines_.data()), size_};
  }

 private:
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  kva_tensor tensor_{};
  std::vector<Line> lines_;
  size_t size_ = 0;
};

}  // namespace kvattn::harness
