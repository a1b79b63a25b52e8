// Attention to listed tokens. It is one call over all segments, whose rows it sees padded and
// rotated as the sealed ones are.
#pragma once

#include "cache/batch.h"
#include "core/listed_rows.h"

namespace kvattn::cache {

class RowLists final : public ListedRows {
 public:
  // Throws for what cannot go with key_rows. Absent if the call has none.
  static IndexView view_of(const kva_attention& attention, Handles handles);

  // The batch must outlive it.
  RowLists(const Batch& batch, const Backend& backend) : batch_(batch), backend_(backend) {}

  // Throws for an entry that its sequence does not hold.
  void check_entries(const Problem& call) const;
  // Sets K, V and the lists of a call that is about some of the batch's sequences.
  void describe(Range sequences, Problem& problem) const;
  // Ahead of running such a call.
  void select(Range sequences) { first_ = sequences.begin; }

  [[nodiscard]] bool is_latent() const override { return batch_.layer.sealed.is_latent; }
  [[nodiscard]] StoredRow find(bool is_keys, const RowIndex& at) const override;

 private:
  const Batch& batch_;
  const Backend& backend_;
  int64_t first_ = 0;
};

}  // namespace kvattn::cache
