#pragma once

#include <atomic>

#include "api/turns.h"
#include "core/backend.h"

struct kva_context {
  std::unique_ptr<kvattn::Backend> backend;
  std::atomic<int> threads{1};

  // Held for the whole of a call that uses the workspace.
  kvattn::Turns workspace_turns{"context; give the inner call a workspace or a context of its own"};
  kvattn::Device::Memory workspace;
  std::atomic<int64_t> workspace_bytes{0};
};
