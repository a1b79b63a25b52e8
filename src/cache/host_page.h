// A copy of a page in host memory, with its rows in order whatever the backend's own order is.
#pragma once

#include "cache/layer.h"

namespace kvattn::cache {

class HostPage {
 public:
  explicit HostPage(const Backend& backend) : backend_(backend) {}

  // Each of these three replaces the last one's page.
  void clear(const PageLayout& layout);
  void fetch(const PageLayout& layout, const Page& page, void* queue);
  // Only to be read, so it may be the page itself.
  void look_at(const PageLayout& layout, const Page& page, void* queue);

  void write_to(const Page& page, void* queue) const;

  [[nodiscard]] View keys() const { return layout_->rows("K", layout_->keys, start_); }
  [[nodiscard]] View values() const { return layout_->rows("V", layout_->values, start_); }
  [[nodiscard]] View statistics() const { return layout_->statistics(start_); }
  [[nodiscard]] int64_t bytes() const { return bytes_of(bytes_); }

 private:
  void make_room(const PageLayout& layout);
  [[nodiscard]] const PageOrder* order_of(const Side& side) const {
    return layout_->order_of(side, backend_);
  }

  const Backend& backend_;
  const PageLayout* layout_ = nullptr;
  std::vector<std::byte> bytes_;
  std::byte* start_ = nullptr;
};

}  // namespace kvattn::cache
