// One device of a Driver, for one context. Errors of the runtime become exceptions here.
#pragma once

#include <atomic>
#include <mutex>

#include "backends/simt/driver.h"
#include "core/device.h"

namespace kvattn::simt {

class Gpu final : public Device {
 public:
  Gpu(Driver& driver, int ordinal, const DeviceFacts& facts);

  [[nodiscard]] const DeviceFacts& facts() const { return facts_; }

  [[nodiscard]] kva_memory memory() const override { return KVA_MEMORY_DEVICE; }
  [[nodiscard]] bool reads_host_memory() const override { return facts_.reads_host_memory; }
  void release(std::byte* memory) const noexcept override;
  void copy(void* to, const void* from, int64_t bytes, void* queue) const override;

  void check_queue(const void* /*queue*/) const override {}
  [[nodiscard]] void* create_queue() const override;
  void destroy_queue(void* queue) const override;
  void wait(void* queue, void* event) const override;
  void signal(void* queue, void* event) const override;
  void synchronize(void* queue) const override;

  // How many groups of an attention kernel the whole device runs at once. It loads the kernel.
  [[nodiscard]] int resident_groups(int kernel, int shared_bytes) const;
  void launch(const Launch& launch, void* queue) const;

  template <class Arguments>
  void launch_utility(Kernel kernel, int64_t groups, const Arguments& arguments,
                      void* queue) const {
    static_assert(sizeof arguments <= 4096);
    launch({kernel, static_cast<int>(groups), kUtilityThreads, kUtilitySharedBytes, &arguments,
            sizeof arguments},
           queue);
  }

  [[nodiscard]] Fault* fault() const { return reinterpret_cast<Fault*>(log_.get()); }
  // For one call. The queue clears it first, so a captured call starts afresh each time.
  [[nodiscard]] Refusal new_refusal(void* queue) const;

 private:
  // Taken in turn. Two calls share one only if they are this many checked calls apart.
  static constexpr int kRefusals = 4096;

  [[nodiscard]] void* try_allocate(int64_t bytes) const override;
  template <class Call>
  void on_device(const char* doing, Call call) const;

  Driver& driver_;
  int ordinal_;
  DeviceFacts facts_;
  Memory log_;  // a Fault, then the refusals
  mutable std::atomic<unsigned> refusals_taken_{0};
  mutable std::mutex fault_lock_;
  struct Occupancy {
    int shared_bytes, groups;
  };
  mutable std::array<std::atomic<Occupancy>, kTilings.size()> occupancies_{};
};

}  // namespace kvattn::simt
