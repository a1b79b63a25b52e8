#include "call.h"

#include <atomic>
#include <map>

namespace kvattn::python {
namespace {

std::atomic<int32_t> thread_setting{0};

kva_backend backend_of(Device device) {
  if (device.is_cpu()) return KVA_BACKEND_CPU;
  if (device.type == nb::device::cuda::value) return KVA_BACKEND_CUDA;
  if (device.type == nb::device::rocm::value) return KVA_BACKEND_HIP;
  wrong_value("the data", "is on " + device.name() + "; it must be on the CPU, CUDA or ROCm");
}

int32_t checked_threads(int32_t threads) {
  return kva::Context({.struct_size = sizeof(kva_context_options), .threads = threads})
      .info()
      .threads;
}

}  // namespace

void set_threads(int32_t threads) {
  checked_threads(threads);
  thread_setting = threads;
}

int32_t threads() { return checked_threads(thread_setting); }

kva::Context create_context(Device device) {
  return kva::Context({.struct_size = sizeof(kva_context_options),
                       .backend = backend_of(device),
                       .device = device.number});
}

int32_t Call::chosen_threads() { return thread_setting; }

const Array& Call::add(const char* name, nb::handle object, Access access) {
  const Array& array = arrays_.emplace_back(name, object, access);
  if (owner_ == nullptr) {
    owner_ = name;
    device_ = array.device();
  }
  if (array.device() != device_) {
    wrong_value(name,
                "is on " + array.device().name() + ", but " + owner_ + " is on " + device_.name());
  }
  if (device_.is_cpu()) return array;
  if (arrays_.size() == 1) stream_ = array.stream();
  if (array.stream() != stream_)
    wrong_value(name, std::string("is on another stream than ") + arrays_.front().name());
  // Its library could go on in a stream that does not wait for the default one.
  if (!array.has_stream()) must_wait_ = true;
  return array;
}

kva_tensor Call::stored(const char* name, nb::handle given, Access access) {
  if (!nb::isinstance<nb::tuple>(given) || nb::len(given) != 2)
    return add(name, given, access).floats();
  const auto pair = nb::borrow<nb::tuple>(given);
  return add(name, pair[0], access).blocks(format("format", pair[1]));
}

kva_indices Call::optional_indices(const char* name, nb::handle array) {
  if (array.is_none()) return {};
  expect_faults();
  return add(name, array, Access::read).indices();
}

const kva::Context& Call::own_context() const {
  thread_local std::map<std::tuple<Device, void*, int>, kva::Context> contexts;
  const std::tuple key{device_, stream_, Nesting::depth};
  const auto found = contexts.find(key);
  return found != contexts.end() ? found->second
                                 : contexts.emplace(key, create_context(device_)).first->second;
}

}  // namespace kvattn::python
