// 16-bit copies of some cells of a layer of the host's cache.
//
// The host shifts, restores and frees cells without telling us. So a copy also keeps the bytes that
// the host stored, and stands for its cell only while the cell still holds them.
#pragma once

#include <kvattn/kvattn.hpp>

#include <bitset>
#include <vector>

#include "host_cache.h"

namespace kvattn::ggml {

// Equal slots in one piece of memory, so that a row list can name them. All layers of one shape
// share it, and so use the same slots in turn for a long batch.
class SlotPool {
 public:
  static constexpr int64_t kAlignment = 64;

  explicit SlotPool(int64_t slot_bytes) : slot_bytes_(slot_bytes) {}

  // So that as many can be taken. It may move all slots.
  void make_room(int64_t count);
  int32_t take() noexcept;
  void give_back(int32_t slot) noexcept { free_.push_back(slot); }

  [[nodiscard]] int64_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] int64_t size() const { return std::ssize(memory_) * kAlignment / slot_bytes_; }
  [[nodiscard]] std::byte* at(int32_t slot) {
    return reinterpret_cast<std::byte*>(memory_.data()) + slot * slot_bytes_;
  }

 private:
  struct alignas(kAlignment) Line {
    std::array<std::byte, kAlignment> bytes;
  };

  int64_t slot_bytes_;
  std::vector<Line> memory_;
  std::vector<int32_t> free_;  // has room for all
};

// A slot has the values of each side in f16, and then the bytes that the host stored for each.
struct SlotLayout {
  explicit SlotLayout(const CacheLayer& cache);

  std::array<int64_t, 2> values{}, stored{};  // offsets
  int64_t bytes = 0;
};

inline constexpr int kMostSequences = 256;  // as in llama.cpp
using Sequences = std::bitset<kMostSequences>;

struct Copy {
  int64_t cell;
  int32_t slot;
  bool is_usable = true;
  bool is_first = false;  // among its sequence's first tokens
  // By the queries of the node that is being computed: by any, and by one of a later token.
  bool is_seen = false, is_followed = false;
  Sequences holders{};
};

class LayerCopies {
 public:
  LayerCopies(const CacheLayer& given, SlotPool& pool)
      : cache(given), layout_(given), pool_(pool) {}
  LayerCopies(const LayerCopies&) = delete;
  LayerCopies& operator=(const LayerCopies&) = delete;
  ~LayerCopies();

  // Adds a copy for each row of a write. It is for fill() to give them their contents.
  void add(const Tensor& write);
  // From the row that the host has just stored in the copy's cell. False if the copy would not be a
  // finer version of the cell: the row overflows f16, or the host changed it on the way.
  bool fill(const Host& host, const kva::Context& context, const Copy& copy, size_t side,
            const float* row) const noexcept;
  // Whether all of these that are seen are current. The stale ones become unusable.
  bool check(std::span<Copy> some) const noexcept;
  // Like `operand`, a view of K (0) or V (1) in the cache, but with a token for each slot.
  [[nodiscard]] kva_tensor in_place_of(kva_tensor operand, size_t side) const;

  template <class Condition>
  void drop_if(Condition is_dropped) noexcept {
    std::erase_if(all, [&](const Copy& copy) {
      if (!is_dropped(copy)) return false;
      pool_.give_back(copy.slot);
      return true;
    });
  }

  const CacheLayer cache;
  std::vector<Copy> all;  // oldest first

 private:
  [[nodiscard]] bool is_current(const Copy& copy) const noexcept;

  SlotLayout layout_;
  SlotPool& pool_;
};

}  // namespace kvattn::ggml
