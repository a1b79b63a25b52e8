#include "backends/metal/stream.h"

#include <utility>

#include "core/error.h"

namespace kvattn::metal {

void Stream::retire(Owned& commands) {
  if (!commands) return;
  std::string error = driver_.wait(commands.get());
  if (failure_.empty()) failure_ = std::move(error);
  commands.reset();
}

void Stream::commit() {
  if (!open_) return;
  driver_.commit(open_.get());
  Owned& place = committed_[next_++ % committed_.size()];
  retire(place);
  place = std::move(open_);
  has_long_work_ = false;
}

void Stream::retire_all() {
  commit();
  for (size_t i = 0; i < committed_.size(); ++i)
    retire(committed_[(next_ + i) % committed_.size()]);
}

void Stream::flush() {
  const std::lock_guard guard(lock_);
  commit();
}

void Stream::finish() {
  const std::lock_guard guard(lock_);
  retire_all();
  if (!failure_.empty())
    fail(KVA_DEVICE_ERROR, driver_.facts().name,
         " failed to finish its work: ", std::exchange(failure_, {}));
}

void Stream::settle() noexcept {
  try {
    const std::lock_guard guard(lock_);
    retire_all();
  } catch (const std::exception&) {
    // There was no memory for an error's message, and the work has ended all the same.
  }
}

}  // namespace kvattn::metal
