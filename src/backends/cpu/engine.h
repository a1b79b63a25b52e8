// Runs a plan: each worker claims items, walks their tiles, and merges what they give.
#pragma once

#include "backends/cpu/plan.h"
#include "backends/cpu/team.h"

namespace kvattn::cpu {

int64_t workspace_bytes(const Tiling& tiling, const Plan& plan);

Outcome run(const Tiling& tiling, const Plan& plan, std::byte* workspace, Team& team);

}  // namespace kvattn::cpu
