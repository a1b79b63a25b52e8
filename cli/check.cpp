#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/case_order.h"
#include "cli/commands.h"
#include "cli/progress_line.h"
#include "common/backends.h"
#include "harness/targets.h"

namespace kvattn::cli {
namespace {

using Json = nlohmann::ordered_json;

std::vector<kva::Context> chosen_contexts(const CheckOptions& options) {
  std::optional<kva_backend> only;
  if (options.backend) only = backend_named("--backend", *options.backend);
  if (options.variant) {
    kva_context_options wanted = harness::options_for(
        {.backend = *only, .device = options.device.value_or(0)}, options.threads);
    wanted.variant = options.variant->c_str();
    wanted.allow_software = options.device ? 1 : 0;
    std::vector<kva::Context> contexts;
    contexts.emplace_back(wanted);
    return contexts;
  }
  // Says why, if that device cannot be had.
  if (only && options.device)
    kva::Context(harness::options_for({.backend = *only, .device = *options.device}, 1));
  std::vector<kva::Context> contexts =
      harness::available_contexts(options.threads, only, options.device);
  if (!variable("KVATTN_ISA").empty()) {
    const std::string_view forced = kva::Context().info().variant;
    std::erase_if(contexts, [&](const kva::Context& context) {
      return context.info().backend == KVA_BACKEND_CPU && context.info().variant != forced;
    });
  }
  if (contexts.empty())
    throw std::runtime_error(
        fmt::format("{} has nothing to check here; `kvattn info` says why", *options.backend));
  return contexts;
}

std::vector<harness::Family> chosen_families(const std::vector<std::string>& wanted) {
  std::vector<harness::Family> families = harness::conformance_families();
  if (wanted.empty()) return families;
  Choices names;
  for (const harness::Family& family : families) names.emplace_back(family.name);
  std::set<std::string_view> kept;
  for (const std::string& name : wanted) kept.insert(names[choose("--family", name, names)]);
  std::erase_if(families, [&](const auto& family) { return !kept.contains(family.name); });
  return families;
}

std::string label_of(const kva::Context& context) {
  return fmt::format("{} {}", context.info().backend_name, context.info().variant);
}

void print_list(std::span<const kva::Context> contexts, std::span<const harness::Family> families,
                bool json) {
  Json list;
  for (const kva::Context& context : contexts) {
    list["variants"].push_back(
        {{"backend", context.info().backend_name}, {"variant", context.info().variant}});
    if (!json) fmt::print("variant  {}\n", label_of(context));
  }
  for (const harness::Family& family : families) {
    list["families"].push_back({{"family", family.name}, {"cases", family.cases.size()}});
    if (!json) fmt::print("family   {}, {} cases\n", family.name, family.cases.size());
  }
  if (json) fmt::print("{}\n", list.dump(2));
}

// At once, since the next kernel may end the process.
void print_event(const Json& event) {
  fmt::print("{}\n", event.dump());
  std::fflush(stdout);
}

// What some cases gave on one context. A case that the context is not meant to take, such as a
// head size beyond a GPU's limit, does not count.
struct Tally {
  size_t cases = 0;
  double worst_error = 0, worst_share = 0;
  std::set<std::string> kernels;  // named without their formats
  std::vector<std::string> failures;

  void add(const Tally& other) {
    cases += other.cases;
    worst_error = std::max(worst_error, other.worst_error);
    worst_share = std::max(worst_share, other.worst_share);
    kernels.insert(other.kernels.begin(), other.kernels.end());
    failures.insert(failures.end(), other.failures.begin(), other.failures.end());
  }

  [[nodiscard]] Json to_json(const char* family, const kva::Context& context) const {
    return {{"family", family},
            {"backend", context.info().backend_name},
            {"variant", context.info().variant},
            {"cases", cases},
            {"worst_error", worst_error},
            {"share_of_bound", worst_share},
            {"kernels", kernels},
            {"failures", failures}};
  }
};

// One tally for each context.
std::vector<Tally> check_case(const harness::Case& spec, std::span<const kva::Context> contexts) {
  std::vector<int> disabled_before;
  for (const kva::Context& context : contexts)
    disabled_before.push_back(context.info().disabled_kernels);
  std::vector<Tally> tallies(contexts.size());
  for (const harness::Verdict& verdict : harness::judge(spec, contexts)) {
    Tally& tally = tallies[verdict.context];
    tally.cases = 1;
    tally.worst_error = std::max(tally.worst_error, verdict.errors.mean);
    tally.worst_share = std::max(tally.worst_share, verdict.share_of_bound);
    tally.kernels.insert(verdict.kernel.substr(0, verdict.kernel.find(" K=")));
    if (verdict.share_of_bound <= 1) continue;
    tally.failures.push_back(fmt::format("{}: {}: error {:.1e}, {:.3g} times the bound",
                                         verdict.kernel, describe(spec), verdict.errors.mean,
                                         verdict.share_of_bound));
  }
  for (size_t index = 0; index < contexts.size(); ++index) {
    if (const int disabled = contexts[index].info().disabled_kernels - disabled_before[index]) {
      tallies[index].failures.push_back(
          fmt::format("{}: {} kernels are disabled", describe(spec), disabled));
    }
  }
  return tallies;
}

struct FamilyResult {
  const char* name;
  size_t cases_left;
  std::vector<Tally> tallies;  // by context
};

void print_rows(const FamilyResult& family, std::span<const kva::Context> contexts) {
  for (size_t index = 0; const Tally& tally : family.tallies) {
    const std::string cases = family.cases_left == 0 ? fmt::to_string(tally.cases)
                                                     : fmt::format("{} of {}", tally.cases,
                                                                   tally.cases + family.cases_left);
    fmt::print("{:<14} {:<19} {:>10} {:>12.1e} {:>14.1f}%\n", family.name,
               label_of(contexts[index++]), cases, tally.worst_error, 100 * tally.worst_share);
    for (const std::string& failure : tally.failures) fmt::print("  FAILED {}\n", failure);
  }
  std::fflush(stdout);
}

// Prints the table or the events on the way.
std::vector<FamilyResult> check_cases(const CheckOptions& options,
                                      std::span<const harness::Family> families,
                                      std::span<const kva::Context> contexts) {
  const auto start = std::chrono::steady_clock::now();
  const auto is_late = [&] {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    return options.seconds && spent.count() >= *options.seconds;
  };
  std::vector<FamilyResult> results;
  for (const harness::Family& family : families)
    results.push_back({family.name, family.cases.size(), std::vector<Tally>(contexts.size())});
  const bool has_table = !options.json && !options.events;
  if (has_table)
    fmt::print("{:<14} {:<19} {:>10} {:>12} {:>15}\n", "family", "backend", "cases", "worst error",
               "share of bound");

  const std::vector<CaseIndex> order = case_order(families, options.seconds.has_value());
  std::optional<ProgressLine> progress;
  size_t printed = 0;
  bool has_judged = false;
  for (size_t at = options.skip; at < order.size() && !(has_judged && is_late()); ++at) {
    FamilyResult& result = results[order[at].family];
    const harness::Case& spec = families[order[at].family].cases[order[at].within_family];
    if (options.events) {
      print_event({{"starting", at}, {"family", result.name}, {"case", describe(spec)}});
    } else {
      if (!progress) progress.emplace();
      progress->show(fmt::format("case {} of {}, in {}", at + 1, order.size(), result.name));
    }
    for (size_t index = 0; const Tally& tally : check_case(spec, contexts)) {
      has_judged = has_judged || tally.cases != 0;
      if (options.events) print_event(tally.to_json(result.name, contexts[index]));
      result.tallies[index++].add(tally);
    }
    --result.cases_left;
    while (has_table && printed < results.size() && results[printed].cases_left == 0) {
      progress.reset();
      print_rows(results[printed++], contexts);
    }
  }
  progress.reset();
  while (has_table && printed < results.size()) print_rows(results[printed++], contexts);
  return results;
}

}  // namespace

int check(const CheckOptions& options) {
  const std::vector<harness::Family> families = chosen_families(options.families);
  const std::vector<kva::Context> contexts = chosen_contexts(options);
  if (options.list) {
    print_list(contexts, families, options.json);
    return 0;
  }
  Json rows;
  Tally total;
  size_t cases_left = 0;
  for (const FamilyResult& family : check_cases(options, families, contexts)) {
    cases_left += family.cases_left;
    for (size_t index = 0; const Tally& tally : family.tallies) {
      total.add(tally);
      rows.emplace_back(tally.to_json(family.name, contexts[index++]))["cases_left"] =
          family.cases_left;
    }
  }
  const bool passed = total.cases != 0 && total.failures.empty();
  const Json verdict{{"passed", passed}, {"complete", cases_left == 0}, {"results", rows}};
  if (options.json) {
    fmt::print("{}\n", verdict.dump(2));
  } else if (!options.events && total.cases != 0) {
    if (passed) fmt::print("\nEvery answer is within its bound, in both precisions.\n");
    if (!passed) fmt::print("\n{} answers are out of bounds.\n", total.failures.size());
    if (cases_left != 0) fmt::print("This was a sample: {} cases were not run.\n", cases_left);
  }
  if (total.cases == 0) fmt::print(stderr, "kvattn: no case was checked\n");
  return passed ? 0 : 1;
}

}  // namespace kvattn::cli
