// Which keys of an attention call have a copy, and which queries see those.
#pragma once

#include "copies.h"
#include "host_threads.h"

namespace kvattn::ggml {

// Its memory is used again from call to call.
class CopiedKeys {
 public:
  struct Key {
    int32_t copy;    // its place among the layer's
    int64_t column;  // in the call's mask
  };

  // Marks the copies that are seen, and those that have been replaced. Some may yet be stale.
  void find(LayerCopies& copies, const kva_attention& call, HostThreads& threads);

  [[nodiscard]] bool empty() const { return width_ == 0; }
  [[nodiscard]] int64_t batches() const { return call_->q.batches; }
  [[nodiscard]] int64_t queries() const { return call_->q.tokens; }
  // The most keys in a batch: with copies, and in all.
  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] int64_t columns() const {
    return call_->key_rows.count != 0 ? call_->key_rows.count / batches() : call_->k.tokens;
  }
  // Oldest first.
  [[nodiscard]] std::span<const Key> of(int64_t batch) const { return keys_[batch]; }
  [[nodiscard]] bool sees(int64_t batch, int64_t query, size_t key) const {
    return mask_[mask_start(batch, query) + key] != kHidden;
  }
  // Among all keys, copied or not.
  [[nodiscard]] bool sees_more_than(int64_t batch, int64_t query, int64_t count) const;

  // The call over just these keys, in their copies.
  [[nodiscard]] kva_attention call_on(const LayerCopies& copies) const;
  // Hides them in the call's own mask, or shows them again. A second mask would grow with the
  // context, and the host does nothing else while it waits for a node.
  void set_hidden(bool is_hidden, HostThreads& threads) const;

 private:
  static constexpr uint16_t kHidden = 0xFC00;  // minus infinity

  void index_cells(std::span<Copy> copies);
  void find_by_cell(std::span<Copy> copies, int64_t first_cell);
  void find_in_list(std::span<Copy> copies, int64_t first_cell, int64_t batch);
  void add_if_seen(std::span<Copy> copies, int64_t batch, Key key);
  [[nodiscard]] bool may_have_copies(int64_t first_cell, std::span<const int32_t> rows) const;
  void gather(const LayerCopies& copies, HostThreads& threads);
  template <class Visit>
  void for_each_mask_row(HostThreads& threads, Visit visit) const;

  [[nodiscard]] int64_t batch_cells() const {
    return call_->k.batches == 1 ? 0 : call_->k.batch_stride / call_->k.token_stride;
  }
  [[nodiscard]] int64_t mask_start(int64_t batch, int64_t query) const {
    return (batch * queries() + query) * width_;
  }
  [[nodiscard]] uint16_t* call_mask(int64_t batch, int64_t query) const;

  const kva_attention* call_ = nullptr;
  // A hash table from a cell to its copy: each bucket's latest copy, and for each the one before.
  std::vector<int32_t> latest_, earlier_;
  std::bitset<4096> has_copies_;  // for each run of kRunCells cells, and those that share its bit
  std::vector<std::vector<Key>> keys_;  // by batch
  int64_t width_ = 0;
  std::vector<int32_t> slots_;  // [batch][key]
  std::vector<uint16_t> mask_;  // [batch][query][key]
};

}  // namespace kvattn::ggml
