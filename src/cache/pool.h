// The pages of one layer. They are allocated in slabs and never move.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "core/device.h"

namespace kvattn::cache {

// A multiple of every kernel's tile, so that no tile straddles two pages.
inline constexpr int64_t kPageTokens = 128;

template <class Item>
int64_t bytes_of(const std::vector<Item>& items) {
  return static_cast<int64_t>(items.capacity() *
                              sizeof(Item));  // NOLINT(bugprone-sizeof-expression)
}

struct Page {
  kva_buffer buffer;
  std::byte* address;
  int64_t owners = 0;
};

class Pool {
 public:
  Pool(const Device& device, int64_t page_bytes) : device_(device), page_bytes_(page_bytes) {}

  [[nodiscard]] int64_t page_bytes() const { return page_bytes_; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t used() const { return size_ - std::ssize(spare_); }
  // The pages, and the host's records of them.
  [[nodiscard]] int64_t bytes() const {
    return size_ * (page_bytes_ + int64_t{sizeof(Page)}) + bytes_of(spare_) + bytes_of(handles_) +
           std::ssize(slabs_) * int64_t{sizeof(Slab)};
  }
  [[nodiscard]] std::span<void* const> handles() const { return handles_; }
  // Kernels reach every page by its distance from this one, which is null in an empty pool.
  [[nodiscard]] std::byte* origin() const {
    return slabs_.empty() ? nullptr : slabs_.front().pages.front().address;
  }
  [[nodiscard]] int64_t distance_to(const Page& page) const {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(page.address) -
                                reinterpret_cast<uintptr_t>(origin()));
  }

  // To `pages` in all, if it has fewer. A failure leaves it as it was.
  void grow(int64_t pages, int64_t most_in_a_slab);
  // Frees idle slabs, the latest first, as long as `pages` remain.
  void shrink(int64_t pages) noexcept;

  // There must be a spare one.
  Page* take() noexcept;
  void release(Page* page) noexcept;

 private:
  struct Slab {
    Device::Memory memory;
    std::vector<Page> pages;
  };

  void add_slab(int64_t pages);

  const Device& device_;
  int64_t page_bytes_;
  int64_t size_ = 0;
  std::list<Slab> slabs_;
  std::vector<void*> handles_;
  std::vector<Page*> spare_;  // with room for all, so that releasing cannot fail
};

}  // namespace kvattn::cache
