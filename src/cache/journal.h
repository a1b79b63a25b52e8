// What a GPU has been asked to do to a cache, and has not yet been heard from about.
//
// The host counts an append's tokens at once, and its kernels check them later. They write what
// they find to a log on the device, as attention does with the mask's entries that show padding. A
// fault also sets the log's first word, which keeps all of the cache's later kernels from writing.
// So the pages stay as they were, and undoing the appends from that one on is only a truncation.
//
// To *settle* is to wait, read the log and act on it. That must come before anything reads pages on
// the host, or changes a history in a way that a truncation could not undo.
//
// On the host a journal stays empty, and its functions do nothing.
#pragma once

#include <deque>

#include "cache/batch.h"
#include "cache/scratch.h"
#include "cache/screening.h"

namespace kvattn::cache {

class Journal {
 public:
  Journal(std::deque<Layer>& layers, Scratch& scratch)
      : layers_(layers), scratch_(scratch), gpu_(scratch.gpu), log_(scratch) {}

  // A call that has a launch begins with this, which sets Scratch::is_recording.
  void begin(void* queue);
  // Throws for the first fault, once it has undone that append and the later ones.
  void settle() { settle_before(std::ssize(entries_)); }
  // The same if the cache is on that queue, but it keeps a recorded step, which may be run again.
  void synchronize(void* queue);
  // Ahead of the queue's destruction.
  void leave(void* queue);
  // Any thread may ask.
  [[nodiscard]] bool is_empty() const { return is_empty_; }

  // Settles if the layer has gone a page's tokens without, which is as far as a ring can go back.
  void make_room_for_append(const Layer& layer);
  // Launches the checks of an append whose tokens do not count yet: its keys, and then any values.
  void add_append(const Batch& batch, std::span<const Storing> sides, void* queue);
  // `entries` has one for each of the tokens and the mask's heads, and repeats over the sequences.
  void add_padding(const Batch& batch, Range sequences, Range tokens, const View& entries,
                   void* queue);
  // Readies a recording in which each layer has an append, and so many entries of a mask.
  void prepare(int64_t mask_entries);

  // Ends a preparation. Metal would not order the recording after the work on our own queue.
  void finish_queued_work();

  // For the cache's kernels.
  [[nodiscard]] kva_buffer refusal() const {
    return log_.bytes() == 0 ? kva_buffer{} : log_.buffer();
  }
  [[nodiscard]] int64_t bytes() const {
    return log_.bytes() + bytes_of(entries_) + bytes_of(parts_) + bytes_of(fetched_);
  }

 private:
  // One sequence's share of an entry. `batch` and `token` say where it begins in the operand.
  struct Part {
    int64_t sequence;
    Range positions;
    int64_t batch, token;
  };
  struct Entry {
    int64_t layer;
    int64_t offset;  // in the log
    Range parts;
    int64_t mask_heads;  // 0 for an append
    bool is_recorded;
  };
  struct Findings;

  void make_room(int64_t bytes);
  int64_t add_entry(int64_t layer, int64_t first_part, int64_t mask_heads, int64_t bytes);
  [[nodiscard]] std::span<const Part> parts_of(const Entry& entry) const;
  void settle_before(int64_t end);
  void check_append(const Entry& entry, const Findings& findings, bool must_have_run) const;
  void check_stored_rows(const Entry& entry, const Part& part) const;
  void undo_from(int64_t first) noexcept;
  void restart();

  std::deque<Layer>& layers_;
  Scratch& scratch_;
  const gpu::Gpu* gpu_;
  void* queue_ = nullptr;  // of the last call that was not recorded
  Room log_;
  int64_t used_ = 0;  // bytes of the log after its first word
  std::vector<Entry> entries_;
  std::vector<Part> parts_;
  int64_t settled_ = 0;   // so many entries need no further look
  int64_t recorded_ = 0;  // so many last entries are of the latest recording
  std::atomic<bool> is_empty_{true};
  std::vector<float> fetched_;
};

}  // namespace kvattn::cache
