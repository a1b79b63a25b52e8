#include "harness/on_device.h"

#include <algorithm>

namespace kvattn::harness {
namespace {

struct Extent {
  int64_t before = 0;  // the first row
  int64_t bytes = 0;
};

Extent extent_of(const kva_tensor& tensor) {
  Extent extent{0, kva::row_bytes(tensor.format, tensor.size)};
  for (const auto& [count, stride] :
       {std::pair(tensor.batches, tensor.batch_stride), std::pair(tensor.heads, tensor.head_stride),
        std::pair(tensor.tokens, tensor.token_stride)}) {
    if (count == 0) return {};
    extent.before += (count - 1) * std::max<int64_t>(-stride, 0);
    extent.bytes += (count - 1) * std::abs(stride);
  }
  return extent;
}

bool is_odd(const kva_tensor& tensor) {
  return ((reinterpret_cast<intptr_t>(row_of(tensor, {})) | tensor.batch_stride |
           tensor.head_stride | tensor.token_stride) &
          1) != 0;
}

bool lies_within(const kva_tensor& part, const kva_tensor& whole) {
  return row_of(part, {}) == row_of(whole, {}) && part.format == whole.format &&
         part.batch_stride == whole.batch_stride && part.head_stride == whole.head_stride &&
         part.token_stride == whole.token_stride && part.batches <= whole.batches &&
         part.heads <= whole.heads && part.tokens <= whole.tokens && part.size <= whole.size;
}

template <class Call>
void convert(const kva::Context& context, const kva_tensor& from, const kva_tensor& to, Call call) {
  DeviceCopies copies(context);
  const kva_tensor input = copies.of(from);
  call(input, copies.of(to));
  copies.fetch(to);
}

}  // namespace

bool DeviceCopies::is_needed(const kva_buffer& buffer) const {
  return buffer.handle != nullptr && buffer.memory != context_.info().memory;
}

kva_buffer DeviceCopies::allocate_like(const std::byte* first, int64_t bytes) {
  const int64_t lead = reinterpret_cast<intptr_t>(first) & 14;
  return buffers_.emplace_back(context_, lead + bytes).at(lead);
}

void DeviceCopies::transfer(const Entry& entry, bool to_device) const {
  const auto copy = [&](const Index& at, int64_t before, int64_t bytes) {
    const kva_buffer host{.handle = row_of(entry.host, at) - before};
    kva_buffer device = entry.device.data;
    device.offset += offset_of(entry.device, at) - before;
    context_.copy(to_device ? host : device, to_device ? device : host, bytes);
  };
  const kva_tensor& tensor = entry.host;
  if (!is_odd(tensor)) return copy({}, extent_of(tensor).before, extent_of(tensor).bytes);
  for (int64_t row = 0; row < tensor.batches * tensor.heads * tensor.tokens; ++row) {
    copy({row / tensor.tokens / tensor.heads, row / tensor.tokens % tensor.heads,
          row % tensor.tokens},
         0, kva::row_bytes(tensor.format, tensor.size));
  }
}

kva_tensor DeviceCopies::of(const kva_tensor& tensor) {
  if (!is_needed(tensor.data)) return tensor;
  kva_tensor copy = tensor;
  for (int64_t* stride : {&copy.batch_stride, &copy.head_stride, &copy.token_stride})
    *stride *= is_odd(tensor) ? 2 : 1;
  for (const Entry& entry : entries_) {
    copy.data = entry.device.data;
    if (lies_within(tensor, entry.host)) return copy;
  }
  const Extent extent = extent_of(copy);
  copy.data = allocate_like(row_of(tensor, {}) - extent_of(tensor).before, extent.bytes);
  copy.data.offset += extent.before;
  transfer(entries_.emplace_back(Entry{tensor, copy}), true);
  return copy;
}

kva_indices DeviceCopies::of(const kva_indices& indices) {
  if (!is_needed(indices.data)) return indices;
  const int64_t bytes = indices.count * (indices.type == KVA_INDEX_I32 ? 4 : 8);
  const kva_buffer copy = allocate_like(nullptr, bytes);
  context_.copy(indices.data, copy, bytes);
  return {copy, indices.type, indices.count};
}

kva_attention DeviceCopies::of(kva_attention attention) {
  for (kva_tensor* tensor :
       {&attention.q, &attention.k, &attention.v, &attention.output, &attention.log_sum_exp,
        &attention.mask, &attention.sinks, &attention.logit_offsets})
    *tensor = of(*tensor);
  for (kva_indices* indices :
       {&attention.key_lengths, &attention.query_positions, &attention.key_positions,
        &attention.block_table, &attention.query_starts, &attention.key_rows})
    *indices = of(*indices);
  return attention;
}

// What the device holds comes back even after a fault, to show that it is untouched.
void DeviceCopies::fetch(const kva_tensor& tensor, void* queue) {
  const kva_status status = kva_synchronize(context_.get(), queue);
  if (is_needed(tensor.data)) transfer({tensor, of(tensor)}, false);
  kva::check(status);
}

void attend(const kva::Context& context, const kva_attention& attention, const kva_launch* launch) {
  DeviceCopies copies(context);
  context.attend(copies.of(attention), launch);
  copies.fetch(attention.output, launch != nullptr ? launch->queue : nullptr);
  copies.fetch(attention.log_sum_exp);
}

void merge(const kva::Context& context, kva_partials partials) {
  DeviceCopies copies(context);
  std::vector<kva_tensor> outputs;
  std::vector<kva_tensor> log_sum_exps;
  for (int64_t part = 0; part < partials.count; ++part) {
    outputs.push_back(copies.of(partials.outputs[part]));
    log_sum_exps.push_back(copies.of(partials.log_sum_exps[part]));
  }
  context.merge({sizeof partials, partials.count, outputs.data(), log_sum_exps.data(),
                 copies.of(partials.sinks), copies.of(partials.output),
                 copies.of(partials.log_sum_exp)});
  copies.fetch(partials.output);
  copies.fetch(partials.log_sum_exp);
}

void encode(const kva::Context& context, const kva_tensor& values, const kva_tensor& cache) {
  convert(context, values, cache, [&](auto from, auto to) { context.encode(from, to); });
}

void decode(const kva::Context& context, const kva_tensor& cache, const kva_tensor& values) {
  convert(context, cache, values, [&](auto from, auto to) { context.decode(from, to); });
}

void rotate(const kva::Context& context, kva_rotation rotation, const kva_tensor& from,
            const kva_tensor& to) {
  convert(context, from, to,
          [&](auto input, auto output) { context.rotate(rotation, input, output); });
}

}  // namespace kvattn::harness
