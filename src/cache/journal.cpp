#include "cache/journal.h"

#include <cstring>

#include "backends/gpu/rows.h"
#include "core/error.h"
#include "formats/codec.h"

namespace kvattn::cache {
namespace {

constexpr int64_t kLogAlignment = 8;  // the first word has this much to itself
// A page's worth of appends, and of masks for a few sequences.
constexpr int64_t kLogBytesPerLayer = 32 << 10;
constexpr int64_t kMostDoubledLogBytes = 4 << 20;

}  // namespace

// What the kernels of an append leave in the log.
struct Journal::Findings {
  std::array<gpu::Fault, 2> faults;  // in the keys, and in the values
  // Set for rows that are stored exact, but may be too large to be sealed. Only the host can tell.
  int64_t has_large_rows;
  int64_t has_run;  // only set by a recording
};

void Journal::begin(void* queue) {
  if (gpu_ == nullptr) return;
  scratch_.is_recording = gpu_->is_recording(queue);
  if (scratch_.is_recording) return;
  if (queue != queue_) settle();
  queue_ = queue;
  recorded_ = 0;
}

void Journal::synchronize(void* queue) {
  if (queue == queue_) settle_before(std::ssize(entries_) - recorded_);
}

void Journal::leave(void* queue) {
  if (queue != queue_) return;
  gpu_->finish(queue);
  queue_ = nullptr;
}

void Journal::make_room(int64_t bytes) {
  if (gpu_ == nullptr || kLogAlignment + used_ + bytes <= log_.bytes()) return;
  scratch_.require_no_recording("room for the findings of its kernels");
  settle();
  log_.reserve(std::max({kLogAlignment + bytes, std::ssize(layers_) * kLogBytesPerLayer,
                         std::min(2 * log_.bytes(), kMostDoubledLogBytes)}));
  used_ = log_.bytes() - kLogAlignment;
  restart();
}

void Journal::make_room_for_append(const Layer& layer) {
  if (layer.unsettled_tokens >= kPageTokens && !scratch_.is_recording) settle();
  make_room(sizeof(Findings));
}

void Journal::prepare(int64_t mask_entries) {
  // An entry of the mask may have an entry of the journal to itself.
  make_room(std::ssize(layers_) * (int64_t{sizeof(Findings)} + mask_entries * kLogAlignment));
}

void Journal::finish_queued_work() {
  if (gpu_ != nullptr && std::exchange(scratch_.has_queued_work, false)) gpu_->finish(queue_);
}

// Returns its offset.
int64_t Journal::add_entry(int64_t layer, int64_t first_part, int64_t mask_heads, int64_t bytes) {
  const int64_t offset = kLogAlignment + used_;
  entries_.push_back(
      {layer, offset, {first_part, std::ssize(parts_)}, mask_heads, scratch_.is_recording});
  used_ += round_up(bytes, kLogAlignment);
  if (scratch_.is_recording) ++recorded_;
  is_empty_ = false;
  return offset;
}

void Journal::add_append(const Batch& batch, std::span<const Storing> sides, void* queue) {
  if (gpu_ == nullptr) return;
  const int64_t first_part = std::ssize(parts_);
  int64_t most = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    const Range tokens = batch.tokens_of(i);
    most = std::max(most, tokens.size());
    parts_.push_back({batch.sequence(i), Range{0, tokens.size()}.shifted(batch.history(i).length),
                      batch.batch_of(i), tokens.begin});
  }
  const int64_t offset = add_entry(batch.layer_number, first_part, 0, sizeof(Findings));
  const auto field = [&](size_t at) { return log_.buffer(offset + static_cast<int64_t>(at)); };
  batch.layer.unsettled_tokens += most;
  for (size_t side = 0; side < sides.size(); ++side) {
    const Screening screening(batch.layer, side == 0);
    const View& rows = sides[side].values;
    const gpu::Report report{field(side * sizeof(gpu::Fault)), refusal()};
    gpu::launch_check(*gpu_, screening.storable(rows), report, queue);
    if (!screening.open.format->is_float()) {
      gpu::launch_check(*gpu_, sides[side], report, queue);
    } else if (!screening.sealed.format->is_float()) {
      gpu::launch_check(*gpu_, screening.fit(rows),
                        {.refusal = field(offsetof(Findings, has_large_rows))}, queue);
    }
  }
  if (scratch_.is_recording)
    gpu_->write(std::array{int64_t{1}}, field(offsetof(Findings, has_run)), queue);
}

void Journal::add_padding(const Batch& batch, Range sequences, Range tokens, const View& entries,
                          void* queue) {
  const int64_t bytes = formats::f32.row_bytes(entries.rows());
  make_room(round_up(bytes, kLogAlignment));
  const int64_t first_part = std::ssize(parts_);
  for (int64_t i = 0; i < sequences.size(); ++i)
    parts_.push_back({batch.sequence(sequences.begin + i), tokens, i % entries.batches, 0});
  const int64_t offset = add_entry(batch.layer_number, first_part, entries.heads, bytes);
  scratch_.backend.convert(entries, log_.floats(entries.name, entries, offset), {}, {queue});
}

std::span<const Journal::Part> Journal::parts_of(const Entry& entry) const {
  return std::span(parts_).subspan(entry.parts.begin, entry.parts.size());
}

// The entries from `end` on are looked at too, but may not have run yet, and stay.
void Journal::settle_before(int64_t end) {
  if (entries_.empty()) return;
  require(!gpu_->is_recording(queue_),
          "the cache's queue is being captured, but this call must wait for it");
  const int64_t start = entries_[settled_].offset;
  const int64_t bytes = kLogAlignment + used_ - start;
  fetched_.resize(bytes / sizeof(float));
  gpu_->copy(log_.buffer(start), {.handle = fetched_.data()}, bytes, queue_);
  const auto found = [&](const Entry& entry) {
    return &fetched_[(entry.offset - start) / sizeof(float)];
  };

  for (const Entry& entry : std::span(entries_).subspan(settled_)) {
    if (entry.mask_heads == 0) continue;
    for (const Part& part : parts_of(entry)) {
      const float* own = found(entry) + part.batch * part.positions.size() * entry.mask_heads;
      layers_[entry.layer].histories[part.sequence].note_padding(part.positions, own,
                                                                 entry.mask_heads);
    }
  }
  for (int64_t i = settled_; i < std::ssize(entries_); ++i) {
    if (entries_[i].mask_heads != 0) continue;
    Findings findings{};
    std::memcpy(&findings, found(entries_[i]), sizeof findings);
    try {
      check_append(entries_[i], findings, i < end);
    } catch (const Error& error) {
      if (error.status != KVA_INVALID_ARGUMENT) throw;
      undo_from(i);
      restart();
      fail(error.status, error.what(), "; the cache has undone that append and all later ones");
    }
  }
  settled_ = std::max(settled_, end);
  if (settled_ == std::ssize(entries_)) restart();
}

void Journal::check_append(const Entry& entry, const Findings& findings, bool must_have_run) const {
  const std::span parts = parts_of(entry);
  require(!entry.is_recorded || findings.has_run != 0 || !must_have_run, "an append to layer ",
          entry.layer, " was captured or recorded, but has not been run");
  for (size_t side = 0; side < 2; ++side) {
    const gpu::Fault& fault = findings.faults[side];
    if (fault.kind == gpu::Fault::none) continue;
    // Kernels count tokens from the first sequence's.
    const int64_t token = parts.front().token + fault.token;
    const Part& part = *std::ranges::find_if(parts, [&](const Part& one) {
      return one.batch == fault.batch && token < one.token + one.positions.size();
    });
    const ValuePlace place{{fault.batch, fault.head, token},
                           part.positions.begin + token - part.token,
                           part.sequence,
                           entry.layer};
    const Screening screening(layers_[entry.layer], side == 0);
    if (!format_of("", fault.format).is_float()) screening.refuse_row(place);
    screening.refuse_value(std::bit_cast<float>(static_cast<uint32_t>(fault.found)), fault.index,
                           place);
  }
  if (findings.has_large_rows == 0) return;
  for (const Part& part : parts) check_stored_rows(entry, part);
}

void Journal::check_stored_rows(const Entry& entry, const Part& part) const {
  const Layer& layer = layers_[entry.layer];
  HostPage& page = scratch_.exact;
  std::array<float, kMaxHeadSize> row{};
  for (int64_t position = part.positions.begin; position < part.positions.end; ++position) {
    const int64_t cell = position % kPageTokens;
    if (cell == 0 || position == part.positions.begin)
      page.fetch(layer.open, *layer.histories[part.sequence].slot_of(position).open, queue_);
    for (size_t side = 0; side < layer.open.stored_sides(); ++side) {
      const Screening screening(layer, side == 0);
      const View rows = side == 0 ? page.keys() : page.values();
      for (int64_t head = 0; head < layer.heads; ++head) {
        decode_row(*rows.format, rows.row({0, head, cell}), rows.size, row.data());
        screening.check_row(std::span(row).first(screening.open.size),
                            {{part.batch, head, part.token + position - part.positions.begin},
                             position,
                             part.sequence,
                             entry.layer});
      }
    }
  }
}

void Journal::undo_from(int64_t first) noexcept {
  for (const Entry& entry : std::span(entries_).subspan(first)) {
    if (entry.mask_heads != 0) continue;
    for (const Part& part : parts_of(entry))
      layers_[entry.layer].histories[part.sequence].truncate(part.positions.begin);
  }
}

// It waits, since the next work may be a recording, which Metal does not order after ours.
void Journal::restart() {
  const int64_t bytes = kLogAlignment + std::exchange(used_, 0);
  entries_.clear();
  parts_.clear();
  settled_ = recorded_ = 0;
  is_empty_ = true;
  for (Layer& layer : layers_) layer.unsettled_tokens = 0;
  gpu_->clear(log_.buffer(), bytes, queue_);
  gpu_->finish(queue_);
}

}  // namespace kvattn::cache
