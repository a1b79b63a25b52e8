#include "copied_keys.h"

#include <bit>

namespace kvattn::ggml {
namespace {

constexpr int32_t kNone = -1;
constexpr int64_t kRunCells = 64;
constexpr int64_t kMaskEntriesPerThread = 4096;  // that make it worth calling on another

}  // namespace

uint16_t* CopiedKeys::call_mask(int64_t batch, int64_t query) const {
  const kva_tensor& mask = call_->mask;
  return reinterpret_cast<uint16_t*>(static_cast<std::byte*>(mask.data.handle) +
                                     batch * mask.batch_stride + query * mask.token_stride);
}

void CopiedKeys::find(LayerCopies& copies, const kva_attention& call, HostThreads& threads) {
  call_ = &call;
  std::vector<Copy>& all = copies.all;
  index_cells(all);
  if (std::ssize(keys_) < batches()) keys_.resize(batches());
  for (std::vector<Key>& keys : std::span(keys_).first(batches())) keys.clear();
  const auto* start = static_cast<const std::byte*>(call.k.data.handle);
  const int64_t first_cell = (start - copies.cache.sides()[0].data) / call.k.token_stride;
  if (call.key_rows.count == 0) {
    find_by_cell(all, first_cell);
  } else {
    for (int64_t batch = 0; batch < batches(); ++batch)
      find_in_list(all, first_cell + batch * batch_cells(), batch);
  }
  width_ = 0;
  for (const std::vector<Key>& keys : std::span(keys_).first(batches()))
    width_ = std::max<int64_t>(width_, std::ssize(keys));
  gather(copies, threads);
}

// Cells mostly come in runs, so their low bits spread them well.
void CopiedKeys::index_cells(std::span<Copy> copies) {
  latest_.assign(std::bit_ceil(16 * copies.size()), kNone);
  earlier_.resize(copies.size());
  has_copies_.reset();
  for (int32_t number = 0; Copy & copy : copies) {
    copy.is_seen = copy.is_followed = false;
    has_copies_.set(copy.cell / kRunCells % has_copies_.size());
    int32_t& latest = latest_[copy.cell & (latest_.size() - 1)];
    for (int32_t other = latest; other != kNone; other = earlier_[other]) {
      if (copies[other].cell == copy.cell) copies[other].is_usable = false;
    }
    earlier_[number] = std::exchange(latest, number);
    ++number;
  }
}

// A row list is mostly runs of neighbouring cells, which this rules out quickly.
bool CopiedKeys::may_have_copies(int64_t first_cell, std::span<const int32_t> rows) const {
  uint32_t distances = 0;
  for (const int32_t row : rows) distances |= static_cast<uint32_t>(row) - rows[0];
  const size_t run = (first_cell + rows[0]) / kRunCells;
  return distances >= kRunCells || has_copies_[run % has_copies_.size()] ||
         has_copies_[(run + 1) % has_copies_.size()];
}

void CopiedKeys::add_if_seen(std::span<Copy> copies, int64_t batch, Key key) {
  Copy& copy = copies[key.copy];
  for (int64_t query = queries() - 1; query >= 0 && copy.is_usable; --query) {
    if (call_mask(batch, query)[key.column] == kHidden) continue;
    copy.is_seen = true;
    return keys_[batch].push_back(key);
  }
}

void CopiedKeys::find_by_cell(std::span<Copy> copies, int64_t first_cell) {
  const int64_t apart = batch_cells();
  for (int32_t copy = 0; copy < std::ssize(copies); ++copy) {
    const int64_t cell = copies[copy].cell - first_cell;
    const int64_t batch = apart == 0 ? 0 : cell / apart;
    const int64_t column = cell - batch * apart;
    if (cell >= 0 && batch < batches() && column < columns())
      add_if_seen(copies, batch, {copy, column});
  }
}

void CopiedKeys::find_in_list(std::span<Copy> copies, int64_t first_cell, int64_t batch) {
  const int64_t count = columns();
  const int32_t* rows = static_cast<const int32_t*>(call_->key_rows.data.handle) + batch * count;
  for (int64_t first = 0; first < count; first += kRunCells) {
    const int64_t end = std::min(first + kRunCells, count);
    if (!may_have_copies(first_cell, {rows + first, rows + end})) continue;
    for (int64_t column = first; column < end; ++column) {
      const int64_t cell = first_cell + rows[column];
      for (int32_t copy = latest_[cell & (latest_.size() - 1)]; copy != kNone;
           copy = earlier_[copy]) {
        if (copies[copy].cell == cell && rows[column] >= 0)
          add_if_seen(copies, batch, {copy, column});
      }
    }
  }
  std::vector<Key>& keys = keys_[batch];
  if (!std::ranges::is_sorted(keys, {}, &Key::copy)) std::ranges::sort(keys, {}, &Key::copy);
}

// Calls visit(keys, the row of the call's mask, the start of the row in ours).
template <class Visit>
void CopiedKeys::for_each_mask_row(HostThreads& threads, Visit visit) const {
  const int64_t least = kMaskEntriesPerThread / std::max<int64_t>(width_, 1);
  threads.split(batches() * queries(), least, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      visit(of(row / queries()), call_mask(row / queries(), row % queries()), row * width_);
  });
}

void CopiedKeys::gather(const LayerCopies& copies, HostThreads& threads) {
  slots_.assign(batches() * width_, kNone);
  for (int64_t batch = 0; batch < batches(); ++batch) {
    std::ranges::transform(of(batch), slots_.begin() + batch * width_,
                           [&](const Key& key) { return copies.all[key.copy].slot; });
  }
  mask_.assign(batches() * queries() * width_, kHidden);
  for_each_mask_row(threads, [&](std::span<const Key> keys, const uint16_t* row, int64_t at) {
    for (const Key& key : keys) mask_[at++] = row[key.column];
  });
}

void CopiedKeys::set_hidden(bool is_hidden, HostThreads& threads) const {
  for_each_mask_row(threads, [&](std::span<const Key> keys, uint16_t* row, int64_t at) {
    for (const Key& key : keys) row[key.column] = is_hidden ? kHidden : mask_[at++];
  });
}

bool CopiedKeys::sees_more_than(int64_t batch, int64_t query, int64_t count) const {
  for (const uint16_t entry : std::span(call_mask(batch, query), columns())) {
    if (entry != kHidden && --count < 0) return true;
  }
  return false;
}

kva_attention CopiedKeys::call_on(const LayerCopies& copies) const {
  kva_attention call = *call_;
  call.k = copies.in_place_of(call.k, 0);
  call.v = copies.in_place_of(call.v, 1);
  call.key_rows = kva::indices(slots_.data(), std::ssize(slots_));
  call.mask = kva::tensor(mask_.data(), KVA_FORMAT_F16, {batches(), 1, queries(), width_});
  call.sinks = {};
  return call;
}

}  // namespace kvattn::ggml
