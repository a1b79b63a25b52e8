// The work of one context that goes to the driver's own queue, and not into a caller's command
// buffer.
#pragma once

#include <array>
#include <mutex>

#include "backends/metal/driver.h"

namespace kvattn::metal {

class Stream {
 public:
  explicit Stream(Driver& driver) : driver_(driver) {}

  // Calls encode(command buffer), with `queue` if that is not null. The system ends a command
  // buffer that holds the GPU for too long, so each of ours gets only one piece that `is_long`.
  template <class Encode>
  void add(void* queue, bool is_long, Encode encode) {
    if (queue != nullptr) return encode(queue);
    const std::lock_guard guard(lock_);
    if (is_long && has_long_work_) commit();
    if (!open_) open_ = {driver_.new_commands(), {&driver_}};
    has_long_work_ |= is_long;
    encode(open_.get());
  }

  void flush();
  // Both wait for all work. The first throws for any that has failed since it was last called.
  void finish();
  void settle() noexcept;

 private:
  void commit();
  void retire(Owned& commands);
  void retire_all();

  Driver& driver_;
  std::mutex lock_;
  Owned open_;
  bool has_long_work_ = false;
  // A ring. With more under way, the oldest is waited for, as Metal's queue itself would at 64.
  std::array<Owned, 32> committed_;
  size_t next_ = 0;
  std::string failure_;
};

}  // namespace kvattn::metal
