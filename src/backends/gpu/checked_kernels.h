// A device's attention pipelines, each built and checked when it is first wanted.
#pragma once

#include <deque>
#include <shared_mutex>
#include <string>

#include "backends/gpu/attention.h"

namespace kvattn::gpu {

template <class Tiling, class Pipeline>
class CheckedKernels {
 public:
  struct Built {
    Pipeline pipeline;       // empty if the driver could not build it
    AttentionKernel kernel;  // but for its number and name
  };

  // Null if it cannot be built or failed check(kernel). Only the first call for a tiling takes
  // time, or allocates.
  template <class Build, class Check>
  const AttentionKernel* get(const Tiling& tiling, Build build, const Check& check) {
    Entry* entry = find(tiling);
    if (entry == nullptr || entry->state == State::unchecked) {
      const std::lock_guard guard(first_use_lock_);
      entry = find(tiling);
      if (entry == nullptr) entry = &add(tiling, build());
      if (entry->state == State::unchecked) {
        const bool is_sound = entry->built.pipeline && check(entry->built.kernel);
        entry->state = is_sound ? State::sound : State::disabled;
        if (!is_sound) ++failures_;
      }
    }
    return entry->state == State::sound ? &entry->built.kernel : nullptr;
  }

  [[nodiscard]] const Pipeline& pipeline(int number) const {
    const std::shared_lock guard(entries_lock_);
    return entries_[number].built.pipeline;
  }
  [[nodiscard]] int failures() const { return failures_; }

 private:
  enum class State { unchecked, sound, disabled };
  struct Entry {
    Tiling tiling;
    Built built;
    std::string name;
    std::atomic<State> state = State::unchecked;
  };

  Entry* find(const Tiling& tiling) {
    const std::shared_lock guard(entries_lock_);
    const auto found = std::ranges::find(entries_, tiling, &Entry::tiling);
    return found == entries_.end() ? nullptr : &*found;
  }

  Entry& add(const Tiling& tiling, Built built) {
    std::string name = (built.kernel.is_decode ? "decode-" : "prefill-") +
                       std::to_string(built.kernel.rows) + "x" + std::to_string(built.kernel.keys);
    const std::unique_lock guard(entries_lock_);
    built.kernel.number = static_cast<int>(entries_.size());
    Entry& entry = entries_.emplace_back();
    entry.tiling = tiling;
    entry.built = std::move(built);
    entry.name = std::move(name);
    entry.built.kernel.name = entry.name.c_str();
    return entry;
  }

  std::mutex first_use_lock_;
  mutable std::shared_mutex entries_lock_;
  std::deque<Entry> entries_;
  std::atomic<int> failures_{0};
};

}  // namespace kvattn::gpu
