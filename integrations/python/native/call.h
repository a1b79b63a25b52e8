// One call into the library: its arrays, which must share a device, and where it runs.
#pragma once

#include <optional>

#include "array.h"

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

  // Calls work(context, launch) without the GIL.
  template <class Work>
  void run(const kva::Context& context, Work&& work) const {
    const kva_launch launch{.struct_size = sizeof(kva_launch), .queue = stream_};
    const nb::gil_scoped_release unlocked;
    if (device_.is_cpu()) context.set_threads(chosen_threads());
    work(context, &launch);
    if (!device_.is_cpu() && must_wait_) context.synchronize(stream_);
  }
  template <class Work>
  void run(Work&& work) const {
    run(own_context(), work);
  }

 private:
  static constexpr size_t kMostArrays = 8;  // of most calls

  static int32_t chosen_threads();
  const Array& add(const char* name, nb::handle object, Access access);
  // Each thread has one for each stream, so that their calls never share a workspace.
  [[nodiscard]] const kva::Context& own_context() const;

  std::vector<Array> arrays_;
  const char* owner_ = nullptr;
  Device device_;
  void* stream_ = nullptr;
  bool must_wait_ = false;
};

}  // namespace kvattn::python
