#include "cache/scratch.h"

namespace kvattn::cache {

void Room::reserve(int64_t bytes) {
  if (bytes <= bytes_) return;
  memory_.reset();
  bytes_ = 0;
  memory_ = device_.allocate(bytes);
  bytes_ = bytes;
}

std::byte* Room::address(int64_t offset) const {
  return offset < bytes_ ? device_.address(memory_.get()) + offset : nullptr;
}

View Room::floats(const char* name, const Shape& shape, int64_t offset) const {
  const int64_t row = formats::f32.row_bytes(shape.size);
  return {shape,
          name,
          &formats::f32,
          address(offset),
          shape.tokens * shape.heads * row,
          row,
          shape.heads * row,
          memory_.get()};
}

std::span<int64_t> IndexArrays::resize(int64_t count) {
  entries_.resize(count);
  if (!is_on_host()) room_.reserve(bytes_of(entries_));
  return entries_;
}

void IndexArrays::upload(void* queue) {
  if (is_on_host() || entries_.empty()) return;
  device_.copy({.handle = entries_.data()}, room_.buffer(),
               static_cast<int64_t>(entries_.size() * sizeof(int64_t)), queue);
}

IndexView IndexArrays::view(const char* name, Range entries) const {
  const std::byte* data = is_on_host()
                              ? reinterpret_cast<const std::byte*>(entries_.data() + entries.begin)
                              : room_.address(entries.begin * int64_t{sizeof(int64_t)});
  return {name, data, sizeof(int64_t), entries.size(), room_.buffer().handle};
}

void Scratch::inspect(const View& view, int64_t batch, Range tokens, const RowLaunch& how,
                      const std::function<void(const RowIndex&, std::span<const float>)>& visit) {
  std::vector<float> host;
  for (int64_t first = tokens.begin; first < tokens.end; first += kPageTokens) {
    View part = tokens_of(view, tokens.within({first, first + kPageTokens}));
    part.data = part.row({batch, 0, 0});
    part.batches = 1;
    host.resize(part.rows() * part.size);
    const int64_t bytes = formats::f32.row_bytes(std::ssize(host));
    rows.reserve(bytes);
    backend.convert(part, rows.floats(view.name, part), {}, how);
    backend.device().copy(rows.buffer(), {.handle = host.data()}, bytes, how.queue);
    for_each_row(part, [&](const RowIndex& at) {
      visit({batch, at.head, first + at.token},
            std::span(host).subspan((at.token * part.heads + at.head) * part.size, part.size));
    });
  }
}

View tokens_of(View view, Range tokens) {
  if (view.data != nullptr) view.data = view.row({0, 0, tokens.begin});
  if (view) view.tokens = tokens.size();
  return view;
}

}  // namespace kvattn::cache
