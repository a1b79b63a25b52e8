// On CUDA and ROCm the host's stream is private, so the two queues are ordered through its events:
//
//   host's   piece, signal `ready`                   wait for `done`, next piece
//   ours            wait for `ready`, attend, signal `done`
#include <charconv>

#include "common/choice.h"
#include "handoff.h"

namespace kvattn::ggml {
namespace {

// The host names its devices after their ordinals: CUDA0, ROCm1.
kva_context_options options_for(Device* device, const std::string& vendor) {
  const std::string_view name = device->name(device);
  const char* end = name.data() + name.size();
  auto options = kva::make<kva_context_options>();
  options.backend = vendor == "CUDA" ? KVA_BACKEND_CUDA : KVA_BACKEND_HIP;
  if (!name.starts_with(vendor) ||
      std::from_chars(name.data() + vendor.size(), end, options.device).ptr != end)
    throw std::runtime_error(std::string(name) + " is not named after its ordinal");
  if (variable("GGML_CUDA_GRAPH_OPT") == "1")
    throw std::runtime_error("GGML_CUDA_GRAPH_OPT=1 spreads the host's work over several streams");
  if (!variable("GGML_CUDA_DEVICES").empty())
    throw std::runtime_error("GGML_CUDA_DEVICES renumbers the devices");
  return options;
}

using OwnedEvent = std::unique_ptr<Event, void (*)(Event*)>;

OwnedEvent new_event(Device* device) {
  Event* (*const create)(Device*) = HostFunction("ggml_backend_event_new");
  void (*const destroy)(Event*) = HostFunction("ggml_backend_event_free");
  OwnedEvent event(create(device), destroy);
  if (!event || event->device != device) throw std::runtime_error("it has no events");
  return event;
}

class EventHandoff final : public Handoff {
 public:
  EventHandoff(const Host& host, Device* device, const kva_context_options& options)
      : options_(options),
        attention_(host, options, KVA_MEMORY_DEVICE),
        queue_(attention_.context()),
        ready_(new_event(device)),
        done_(new_event(device)) {}

  [[nodiscard]] const kva::Context& context() const override { return attention_.context(); }
  [[nodiscard]] std::unique_ptr<Attention> new_attention() const override {
    return std::make_unique<Attention>(attention_.host(), options_, KVA_MEMORY_DEVICE);
  }

  void attend(Backend* backend, const Tensor& node) override {
    record_(ready_.get(), backend);
    queue_.wait(ready_->native);
    attention_.enqueue(node, queue_.get());
    queue_.signal(done_->native);
    wait_(backend, done_.get());
  }

 private:
  kva_context_options options_;
  Attention attention_;
  kva::Queue queue_;
  OwnedEvent ready_, done_;

  void (*record_)(Event*, Backend*) = HostFunction("ggml_backend_event_record");
  void (*wait_)(Backend*, Event*) = HostFunction("ggml_backend_event_wait");
};

}  // namespace

std::unique_ptr<Handoff> cuda_handoff(const Host& host, Device* device, const std::string& vendor) {
  return std::make_unique<EventHandoff>(host, device, options_for(device, vendor));
}

}  // namespace kvattn::ggml
