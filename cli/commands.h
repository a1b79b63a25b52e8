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

// What `bench` and `check` both take.
struct TargetOptions {
  std::optional<std::string> backend, variant;
  std::optional<int> device;
  int threads = 0;
  bool json = false;
};

struct BenchOptions : TargetOptions {
  std::vector<std::string> presets, formats, rows{"dense"};
  // These replace a preset's own.
  std::vector<int64_t> queries, keys;
  std::optional<int64_t> batches, heads, kv_heads, head_size, value_size, window;
  std::optional<std::string> mask;
  bool exact = false;
  int repeats = 5;
};
int bench(const BenchOptions& options);

struct CheckOptions : TargetOptions {
  std::vector<std::string> families;  // all, if empty
  std::optional<double> seconds;      // no case starts later than this, except the first
  size_t skip = 0;
  bool list = false, events = false;
};
int check(const CheckOptions& options);

int run(const std::vector<std::string>& command, bool gpu);

}  // namespace kvattn::cli
