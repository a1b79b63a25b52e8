// One call into the library: its arrays, which must share a device, and where it runs.
#pragma once

#include <optional>

#include "array.h"
#include "signals.h"

namespace kvattn::python {

// For the CPU. 0 follows OpenMP, and so torch.set_num_threads.
void set_threads(int32_t threads);
int32_t threads();

kva::Context create_context(Device device);

class Call {
 public:
  Call() { arrays_.reserve(kMostArrays); }
  // For arrays that must join something that is already on this device.
  Call(const char* owner, Device device) : Call() {
    owner_ = owner;
    device_ = device;
  }

  kva_tensor input(const char* name, nb::handle array) {
    return add(name, array, Access::read).floats();
  }
  kva_tensor output(const char* name, nb::handle array) {
    return add(name, array, Access::write).floats();
  }
  kva_tensor optional_input(const char* name, nb::handle array) {
    return array.is_none() ? kva_tensor{} : input(name, array);
  }
  kva_tensor optional_output(const char* name, nb::handle array) {
    return array.is_none() ? kva_tensor{} : output(name, array);
  }
  // An array of floats, or a pair of an array of bytes and its format.
  kva_tensor stored(const char* name, nb::handle given, Access access = Access::read);
  kva_indices optional_indices(const char* name, nb::handle array);

  // A GPU finds faults in its data only as it runs, so such a call must wait to report them.
  void expect_faults() { must_wait_ = true; }

  // For a conversion, which must then refuse what its float format cannot hold.
  void require_finite() {
    flags_ |= KVA_LAUNCH_REQUIRE_FINITE;
    expect_faults();
  }

  // Calls work(context, launch).
  template <class Work>
  void run(ReleasedGil& released, const kva::Context& context, Work&& work) const {
    kva_launch launch{.struct_size = sizeof(kva_launch), .queue = stream_, .flags = flags_};
    // On a GPU a call only fills a queue, and what it has put there would outlive an interruption.
    if (device_.is_cpu()) {
      context.set_threads(chosen_threads());
      released.check_signals_during(launch);
    }
    work(context, &launch);
    if (!device_.is_cpu() && must_wait_) context.synchronize(stream_);
  }
  // The same, without the GIL and on a context of this thread.
  template <class Work>
  void run(Work&& work) const {
    const Nesting nesting;
    const kva::Context& context = own_context();
    without_gil([&](ReleasedGil& released) { run(released, context, work); });
  }

 private:
  static constexpr size_t kMostArrays = 8;  // of most calls

  // Counts a thread's calls in progress. A signal handler may make one within another.
  struct Nesting {
    Nesting() { ++depth; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --depth; }
    static inline thread_local int depth = 0;
  };

  static int32_t chosen_threads();
  const Array& add(const char* name, nb::handle object, Access access);
  // Each thread has one for each stream and depth, so that calls never share a workspace.
  [[nodiscard]] const kva::Context& own_context() const;

  std::vector<Array> arrays_;
  const char* owner_ = nullptr;
  Device device_;
  void* stream_ = nullptr;
  uint64_t flags_ = 0;
  bool must_wait_ = false;
};

}  // namespace kvattn::python
