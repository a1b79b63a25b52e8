#include "cache/host_page.h"

namespace kvattn::cache {

void HostPage::make_room(const PageLayout& layout) {
  if (std::ssize(bytes_) < layout.bytes) bytes_.resize(layout.bytes);
  layout_ = &layout;
  start_ = bytes_.data();
}

void HostPage::clear(const PageLayout& layout) {
  make_room(layout);
  std::fill_n(start_, layout.bytes, std::byte{0});
}

// A backend with an order of its own has its pages in host memory.
void HostPage::fetch(const PageLayout& layout, const Page& page, void* queue) {
  make_room(layout);
  backend_.device().copy(page.buffer, {.handle = start_}, layout.bytes, queue);
  if (const PageOrder* order = order_of(layout.keys))
    order->to_rows(page.address + layout.keys.offset, true, keys());
  if (const PageOrder* order = order_of(layout.values))
    order->to_rows(page.address + layout.values.offset, false, values());
}

void HostPage::look_at(const PageLayout& layout, const Page& page, void* queue) {
  layout_ = &layout;
  if (backend_.device().memory() != KVA_MEMORY_HOST || order_of(layout.keys) != nullptr ||
      order_of(layout.values) != nullptr)
    return fetch(layout, page, queue);
  start_ = page.address;
}

void HostPage::write_to(const Page& page, void* queue) const {
  backend_.device().copy({.handle = start_}, page.buffer, layout_->bytes, queue);
  if (const PageOrder* order = order_of(layout_->keys))
    order->from_rows(keys(), true, page.address + layout_->keys.offset);
  if (const PageOrder* order = order_of(layout_->values))
    order->from_rows(values(), false, page.address + layout_->values.offset);
}

}  // namespace kvattn::cache
