#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "core/backend.h"

struct kva_context {
  std::unique_ptr<kvattn::Backend> backend;
  std::atomic<int> threads{1};

  // Held for the whole of a call that uses the workspace.
  std::mutex workspace_lock;
  std::atomic<std::thread::id> workspace_holder;
  kvattn::Device::Memory workspace;
  std::atomic<int64_t> workspace_bytes{0};
};
