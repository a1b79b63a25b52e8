#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/progress_line.h"
#include "common/backends.h"
#include "harness/conformance.h"
#include "harness/targets.h"

namespace kvattn::cli {
namespace {

// One family on one context.
struct Tally {
  double worst_error = 0, worst_share = 0;
  std::vector<std::string> failures;
};

std::vector<Tally> check_family(const harness::Family& family,
                                std::span<const kva::Context> contexts) {
  ProgressLine progress;
  std::vector<Tally> tallies(contexts.size());
  for (size_t done = 0; const harness::Case& spec : family.cases) {
    progress.show(fmt::format("{}: case {} of {}", family.name, ++done, family.cases.size()));
    for (const harness::Verdict& verdict : harness::judge(spec, contexts)) {
      Tally& tally = tallies[verdict.context];
      tally.worst_error = std::max(tally.worst_error, verdict.errors.mean);
      tally.worst_share = std::max(tally.worst_share, verdict.share_of_bound);
      if (verdict.share_of_bound <= 1) continue;
      tally.failures.push_back(fmt::format("{}: {}: error {:.1e}, {:.3g} times the bound",
                                           verdict.kernel, describe(spec), verdict.errors.mean,
                                           verdict.share_of_bound));
    }
  }
  for (size_t index = 0; index < contexts.size(); ++index) {
    if (const int disabled = contexts[index].info().disabled_kernels)
      tallies[index].failures.push_back(fmt::format("{} kernels are disabled", disabled));
  }
  return tallies;
}

}  // namespace

int check(const std::optional<std::string>& backend, std::optional<int> device, int threads,
          bool json) {
  const auto only = backend ? std::optional(backend_named("--backend", *backend)) : std::nullopt;
  // Says why, if that device cannot be had.
  if (only && device) kva::Context(harness::options_for({.backend = *only, .device = *device}, 1));
  std::vector<kva::Context> contexts = harness::available_contexts(threads, only, device);
  if (!variable("KVATTN_ISA").empty()) {
    const std::string_view forced = kva::Context().info().variant;
    std::erase_if(contexts, [&](const kva::Context& context) {
      return context.info().backend == KVA_BACKEND_CPU && context.info().variant != forced;
    });
  }
  if (contexts.empty())
    throw std::runtime_error(
        fmt::format("{} has nothing to check here; `kvattn info` says why", *backend));
  nlohmann::ordered_json results;
  size_t failures = 0;
  if (!json)
    fmt::print("{:<14} {:<19} {:>5} {:>12} {:>15}\n", "family", "backend", "cases", "worst error",
               "share of bound");
  for (const harness::Family& family : harness::conformance_families()) {
    const std::vector<Tally> tallies = check_family(family, contexts);
    for (size_t index = 0; index < tallies.size(); ++index) {
      const Tally& tally = tallies[index];
      const kva_context_info target = contexts[index].info();
      failures += tally.failures.size();
      results.push_back({{"family", family.name},
                         {"backend", target.backend_name},
                         {"variant", target.variant},
                         {"cases", family.cases.size()},
                         {"worst_error", tally.worst_error},
                         {"share_of_bound", tally.worst_share},
                         {"failures", tally.failures}});
      if (json) continue;
      fmt::print("{:<14} {:<19} {:>5} {:>12.1e} {:>14.1f}%\n", family.name,
                 fmt::format("{} {}", target.backend_name, target.variant), family.cases.size(),
                 tally.worst_error, 100 * tally.worst_share);
      for (const std::string& failure : tally.failures) fmt::print("  FAILED {}\n", failure);
    }
    std::fflush(stdout);
  }
  if (json) {
    fmt::print("{}\n",
               nlohmann::ordered_json{{"passed", failures == 0}, {"results", results}}.dump(2));
  } else if (failures == 0) {
    fmt::print("\nEvery answer is within its bound, in both precisions.\n");
  } else {
    fmt::print("\n{} answers are out of bounds.\n", failures);
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace kvattn::cli
