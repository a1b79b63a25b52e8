#include "cache/pool.h"

#include "core/error.h"

namespace kvattn::cache {
namespace {

// The most that every Vulkan device can allocate at once.
constexpr int64_t kMaxSlabBytes = int64_t{1} << 30;

}  // namespace

void Pool::add_slab(int64_t pages) {
  Slab slab{device_.allocate(pages * page_bytes_)};
  std::byte* first = device_.address(slab.memory.get());
  slab.pages.reserve(pages);
  for (int64_t offset = 0; offset < pages * page_bytes_; offset += page_bytes_)
    slab.pages.push_back({this, device_.at(slab.memory, offset), first + offset});
  spare_.reserve(size_ + pages);
  handles_.reserve(handles_.size() + 1);
  Slab& kept = slabs_.emplace_back(std::move(slab));
  handles_.push_back(kept.memory.get());
  // Pages are taken from the back: older slabs first, and each in address order.
  spare_.insert(spare_.begin(), pages, nullptr);
  for (int64_t i = 0; i < pages; ++i) spare_[pages - 1 - i] = &kept.pages[i];
  size_ += pages;
}

void Pool::grow(int64_t pages, int64_t most_in_a_slab) {
  const int64_t before = size_;
  const int64_t step = std::max<int64_t>(std::min(most_in_a_slab, kMaxSlabBytes / page_bytes_), 1);
  try {
    while (size_ < pages) add_slab(std::min(step, pages - size_));
  } catch (...) {
    shrink(before);
    throw;
  }
}

void Pool::make_room(int64_t count, int64_t full, int64_t most_in_a_slab) {
  const int64_t least = used() + count;
  if (least <= size_) return;
  const int64_t wanted = std::min(size_ + size_ / kGrowthDivisor, full);
  try {
    grow(std::max(least, wanted), most_in_a_slab);
  } catch (const Error& error) {
    if (error.status != KVA_OUT_OF_MEMORY || least >= wanted) throw;
    grow(least, most_in_a_slab);
  }
}

void Pool::shrink(int64_t pages) noexcept {
  pages = std::max(pages, reserved_);
  for (auto slab = slabs_.end(); slab != slabs_.begin() && size_ > pages;) {
    const std::vector<Page>& own = (--slab)->pages;
    if (size_ - std::ssize(own) < pages || std::ranges::any_of(own, &Page::owners)) continue;
    void* handle = slab->memory.get();
    std::erase_if(spare_, [&](const Page* page) { return page->buffer.handle == handle; });
    std::erase(handles_, handle);
    size_ -= std::ssize(own);
    slab = slabs_.erase(slab);
  }
}

PageRef Pool::take() noexcept {
  PageRef page(spare_.back());
  spare_.pop_back();
  return page;
}

}  // namespace kvattn::cache
