// Answers for a host's GPU device: that it supports the attention nodes that kvattn takes, and that
// they need no room for an f16 copy of the cache. A claim lasts as long as the process.
#pragma once

#include "handoff.h"

namespace kvattn::ggml {

// From then on, all the device's backends must be taken over. Throws if it was left to the host.
void claim(Device* device, Handoff& handoff);
// Gives the device up for good. False if it is too late, since the host now counts on kvattn.
bool leave_to_host(Device* device);

// Whether kvattn runs an attention node of a claimed device. Throws if neither it nor the host can.
bool is_claimed(Device* device, const Tensor& node);

}  // namespace kvattn::ggml
