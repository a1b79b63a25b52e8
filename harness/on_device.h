// Runs calls whose operands are in host memory on any context.
#pragma once

#include <list>

#include "harness/array.h"

namespace kvattn::harness {

// Copies of operands in a context's memory, with the same strides and alignment. Where rows lie at
// odd addresses, which a GPU refuses, the strides are doubled. A context on the host gets the
// operands themselves.
class DeviceCopies {
 public:
  explicit DeviceCopies(const kva::Context& context) : context_(context) {}

  // An operand that lies within an earlier one shares its copy.
  kva_tensor of(const kva_tensor& tensor);
  kva_indices of(const kva_indices& indices);
  kva_attention of(kva_attention attention);

  // Waits for the queue, and then copies a tensor back to the host.
  void fetch(const kva_tensor& tensor, void* queue = nullptr);

 private:
  struct Entry {
    kva_tensor host, device;
  };

  [[nodiscard]] bool is_needed(const kva_buffer& buffer) const;
  kva_buffer allocate_like(const std::byte* first, int64_t bytes);
  void transfer(const Entry& entry, bool to_device) const;

  const kva::Context& context_;
  std::list<kva::Buffer> buffers_;
  std::vector<Entry> entries_;
};

// These have finished when they return.
void attend(const kva::Context& context, const kva_attention& attention,
            const kva_launch* launch = nullptr);
void merge(const kva::Context& context, kva_partials partials);
void encode(const kva::Context& context, const kva_tensor& values, const kva_tensor& cache);
void decode(const kva::Context& context, const kva_tensor& cache, const kva_tensor& values);
void rotate(const kva::Context& context, kva_rotation rotation, const kva_tensor& from,
            const kva_tensor& to);

}  // namespace kvattn::harness
