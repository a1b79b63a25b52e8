// Device memory that a cache's calls reuse. None of it holds K or V for longer than a call.
#pragma once

#include <functional>

#include "cache/pool.h"
#include "core/backend.h"

namespace kvattn::cache {

// Grows on demand, and loses its contents when it does.
class Room {
 public:
  explicit Room(const Device& device) : device_(device) {}

  void reserve(int64_t bytes);
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] kva_buffer buffer() const { return device_.at(memory_); }
  // Packed f32, token by token.
  [[nodiscard]] View floats(const char* name, const Shape& shape, int64_t offset = 0) const;
  [[nodiscard]] std::byte* address(int64_t offset = 0) const;

 private:
  const Device& device_;
  Device::Memory memory_;
  int64_t bytes_ = 0;
};

// Index arrays that the host makes for kernels.
class IndexArrays {
 public:
  explicit IndexArrays(const Device& device) : device_(device), room_(device) {}

  // Makes room for this many entries in all, and gives them to be filled in.
  std::span<int64_t> resize(int64_t count);
  // It follows the work on the queue, which may still be reading the old entries.
  void upload(void* queue);
  [[nodiscard]] IndexView view(const char* name, Range entries) const;
  [[nodiscard]] int64_t bytes() const { return room_.bytes() + bytes_of(entries_); }

 private:
  [[nodiscard]] bool is_on_host() const { return device_.memory() == KVA_MEMORY_HOST; }

  const Device& device_;
  std::vector<int64_t> entries_;
  Room room_;
};

struct Scratch {
  explicit Scratch(const Backend& given)
      : backend(given), rows(given.device()), indices(given.device()) {}

  [[nodiscard]] int64_t bytes() const {
    return rows.bytes() + indices.bytes() + bytes_of(sequences) + bytes_of(pages) +
           bytes_of(page_counts);
  }

  // Brings a batch's rows to the host as f32, a few at a time.
  void inspect(const View& view, int64_t batch, Range tokens, const RowLaunch& how,
               const std::function<void(const RowIndex&, std::span<const float>)>& visit);

  const Backend& backend;
  Room rows;
  IndexArrays indices;
  // Of an append.
  std::vector<int64_t> sequences;
  std::vector<Page*> pages;          // that it has taken
  std::vector<int64_t> page_counts;  // how many of those each sequence gets
};

// Some of a view's tokens. An absent view stays absent.
View tokens_of(View view, Range tokens);

}  // namespace kvattn::cache
