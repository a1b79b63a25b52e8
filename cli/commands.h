// The subcommands. Each returns the exit status, or throws with a message for the user.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/choice.h"

namespace kvattn::cli {

int info(bool json);

inline Choices row_orders() { return {"dense", "consecutive", "scattered"}; }  // as harness::Rows

struct BenchOptions {
  std::vector<std::string> presets, formats, rows{"dense"};
  // These replace a preset's own.
  std::vector<int64_t> queries, keys;
  std::optional<int64_t> batches, heads, kv_heads, head_size, value_size, window;
  std::optional<std::string> mask, backend, variant;
  std::optional<int> device;
  bool exact = false, json = false;
  int threads = 0, repeats = 5;
};
int bench(const BenchOptions& options);

int check(const std::optional<std::string>& backend, std::optional<int> device, int threads,
          bool json);

int run(const std::vector<std::string>& command, bool gpu);

}  // namespace kvattn::cli
