#include "backends/simt/gpu.h"

#include "core/convert.h"
#include "core/error.h"
#include "core/problem.h"

namespace kvattn::simt {
namespace {

// With the message that the host would have given.
void throw_for(const Fault& fault) {
  switch (fault.kind) {
    case Fault::none: return;
    case Fault::key_length:
      return check_key_length(fault.batch, fault.found, fault.limit,
                              "k holds or block_table spans");
    case Fault::query_position: return check_position("query_positions", fault.batch, fault.found);
    case Fault::key_position: return check_position("key_positions", fault.batch, fault.found);
    case Fault::page: return check_page(fault.batch, fault.token, fault.found, fault.limit + 1);
    case Fault::value:
      refuse_to_encode(format_of("cache", fault.format),
                       std::bit_cast<float>(static_cast<uint32_t>(fault.found)),
                       {fault.batch, fault.head, fault.token}, fault.index);
  }
}

}  // namespace

// The calling thread's current device stays as it was.
template <class Call>
void Gpu::on_device(const char* doing, Call call) const {
  int previous = ordinal_;
  Driver::Code code = driver_.select(ordinal_, &previous);
  if (code == 0) code = call();
  if (previous != ordinal_) driver_.select(previous, &previous);
  if (code != 0)
    fail(KVA_DEVICE_ERROR, driver_.name(), " device ", ordinal_, " failed to ", doing, ": ",
         driver_.explain(code));
}

Gpu::Gpu(Driver& driver, int ordinal, const DeviceFacts& facts)
    : driver_(driver),
      ordinal_(ordinal),
      facts_(facts),
      log_(allocate(sizeof(Fault) + kRefusals * sizeof(int32_t))) {
  const Fault none{};
  copy(fault(), &none, sizeof none, nullptr);
}

void* Gpu::try_allocate(int64_t bytes) const {
  void* memory = nullptr;
  on_device("allocate", [&] { return driver_.allocate(bytes, &memory); });
  return memory;
}

void Gpu::release(std::byte* memory) const noexcept {
  try {
    on_device("free", [&] { return driver_.release(memory); });
  } catch (const std::exception&) {
    // The device has failed or the runtime has shut down, and the memory has gone with it.
  }
}

void Gpu::copy(void* to, const void* from, int64_t bytes, void* queue) const {
  on_device("copy", [&] {
    const Driver::Code code = driver_.copy(to, from, bytes, queue);
    return code != 0 ? code : driver_.synchronize(queue);
  });
}

void* Gpu::create_queue() const {
  void* queue = nullptr;
  on_device("create a queue", [&] { return driver_.create_queue(&queue); });
  return queue;
}

void Gpu::destroy_queue(void* queue) const {
  on_device("destroy a queue", [&] { return driver_.destroy_queue(queue); });
}

void Gpu::wait(void* queue, void* event) const {
  on_device("wait for an event", [&] { return driver_.wait(queue, event); });
}

void Gpu::signal(void* queue, void* event) const {
  on_device("signal an event", [&] { return driver_.signal(queue, event); });
}

void Gpu::synchronize(void* queue) const {
  on_device("finish its work", [&] { return driver_.synchronize(queue); });
  if (refusals_taken_ == 0) return;
  const std::lock_guard guard(fault_lock_);
  Fault found{};
  copy(&found, fault(), sizeof found, queue);
  if (found.kind == Fault::none) return;
  const Fault none{};
  copy(fault(), &none, sizeof none, queue);
  throw_for(found);
}

int Gpu::resident_groups(int kernel, int shared_bytes) const {
  Occupancy known = occupancies_[kernel];
  if (known.shared_bytes != shared_bytes) {
    known.shared_bytes = shared_bytes;
    const Launch shape{kernel, 1, kTilings[kernel].threads(), shared_bytes};
    on_device("load a kernel", [&] { return driver_.occupancy(shape, &known.groups); });
    occupancies_[kernel] = known;
  }
  return std::max(known.groups, 1) * facts_.units;
}

void Gpu::launch(const Launch& launch, void* queue) const {
  on_device("launch a kernel", [&] { return driver_.launch(launch, queue); });
}

Refusal Gpu::new_refusal(void* queue) const {
  Refusal refusal = reinterpret_cast<Refusal>(fault() + 1) + refusals_taken_++ % kRefusals;
  on_device("clear memory", [&] { return driver_.clear(refusal, sizeof *refusal, queue); });
  return refusal;
}

}  // namespace kvattn::simt
