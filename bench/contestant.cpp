// One contestant of compare.py. Each has a process of its own, since ggml and its forks share
// their library names. It introduces itself, then answers each line of input with one measurement,
// all in lines of JSON.
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include "bench/ggml_graphs.h"
#include "cli/decimal.h"
#include "harness/ceilings.h"
#include "harness/targets.h"

namespace kvattn::bench {
namespace {

using Json = nlohmann::json;

struct Options {
  std::string preset, format = "f16";
  std::optional<int64_t> keys;
  std::optional<int> vulkan;
  GgmlGraphs::Setup setup;
};

void serve(const Json& introduction, const std::function<Json(const std::string&)>& measure) {
  std::cout << introduction << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);)
    std::cout << measure(line) << '\n' << std::flush;
}

// The request is "read" or "multiply".
void serve_ceilings(int threads) {
  const kva::Context context;
  const kva_context_info cpu = context.info();
  const harness::ReadCeiling read;
  serve({{"processor", cpu.device_name}, {"instruction_set", cpu.variant}},
        [&](const std::string& request) -> Json {
          if (request == "read") return {{"read", read.measure(cpu.variant, threads)}};
          return {{"f32", harness::f32_ceiling(cpu.variant, threads)},
                  {"int16", harness::int16_ceiling(cpu.variant, threads)}};
        });
}

// It has computed the workload once, and the first call's result is in the workload's output.
struct Runner {
  std::function<void()> compute;
  Json workspace_bytes;  // null if it is not known
  std::string device;
};

Runner in_ggml(const GgmlGraphs::Setup& setup, const harness::Workload& workload) {
  const auto graphs = std::make_shared<GgmlGraphs>(setup, workload);
  const kva_attention& first = workload.calls().front();
  graphs->compute();
  graphs->fetch(first.output);
  Runner runner{[graphs] { graphs->compute(); }, nullptr, graphs->device_name()};
  if (!setup.plugin.empty()) {
    const kva::Context planner;
    planner.set_threads(setup.threads);
    runner.workspace_bytes = planner.plan(first).workspace_bytes;
  } else if (setup.gpu.empty()) {
    runner.workspace_bytes = graphs->workspace_bytes();
  }
  return runner;
}

// Operands lie in the device's memory, and each call is waited for, as ggml's graphs are.
Runner on_vulkan(int device, const harness::Workload& workload) {
  struct State {
    kva::Context context;
    harness::DeviceCopies copies{context};
    std::vector<kva_attention> calls{};
  };
  const std::shared_ptr<State> state(new State{
      kva::Context(harness::options_for({.backend = KVA_BACKEND_VULKAN, .device = device}, 1))});
  for (const kva_attention& call : workload.calls()) state->calls.push_back(state->copies.of(call));
  const auto compute = [state] {
    for (const kva_attention& call : state->calls) {
      state->context.attend(call);
      state->context.synchronize();
    }
  };
  compute();
  state->copies.fetch(workload.calls().front().output);
  return {compute, state->context.plan(state->calls.front()).workspace_bytes,
          state->context.info().device_name};
}

void serve_attention(const Options& options) {
  harness::Case spec = harness::presets().at(options.preset);
  spec.keys = options.keys.value_or(spec.keys);
  set_formats(spec, options.format);
  const harness::Workload workload(spec);
  const kva_attention& first = workload.calls().front();
  const Runner runner =
      options.vulkan ? on_vulkan(*options.vulkan, workload) : in_ggml(options.setup, workload);
  const Json introduction{{"heads", spec.heads},
                          {"kv_heads", spec.kv_heads},
                          {"key_size", spec.key_size},
                          {"value_size", spec.value_size},
                          {"queries", spec.queries},
                          {"keys", spec.keys},
                          {"causal", spec.mask == harness::Mask::causal},
                          {"streaming", workload.is_streaming()},
                          {"caches", workload.calls().size()},
                          {"operations", workload.operations()},
                          {"cache_bytes", workload.cache_bytes()},
                          {"device", runner.device},
                          {"workspace_bytes", runner.workspace_bytes},
                          {"error", std::min(workload.sampled_error(first.output), 1e30)},
                          {"error_bound", workload.error_bound()}};
  serve(introduction, [&](const std::string& /*request*/) -> Json {
    return {{"seconds",
             harness::seconds_of(runner.compute) / static_cast<double>(workload.calls().size())}};
  });
}

int parse_and_serve(int argc, char** argv) {
  Options options;
  CLI::App app("One contestant of bench.compare; without a preset, the machine's ceilings");
  app.add_option("--preset", options.preset)->check(CLI::IsMember(harness::presets()));
  app.add_option("--format", options.format);
  app.add_option("--keys", options.keys)->check(CLI::Range(1, 1 << 24));
  app.add_option("--library", options.setup.library, "A libggml.so");
  app.add_option("--plugin", options.setup.plugin,
                 "Compute on this plug-in, not on the library's CPU backend");
  app.add_option("--gpu", options.setup.gpu, "Compute on this device of the library");
  app.add_option("--vulkan", options.vulkan, "Compute with kvattn's C API on this Vulkan device");
  app.add_option("--precision", options.setup.precision, "A ggml_prec of the library");
  app.add_option("--threads", options.setup.threads)->check(CLI::Range(1, 1024));
  cli::read_numbers_as_decimal(app);
  CLI11_PARSE(app, argc, argv);
  options.preset.empty() ? serve_ceilings(options.setup.threads) : serve_attention(options);
  return 0;
}

}  // namespace
}  // namespace kvattn::bench

int main(int argc, char** argv) {
  try {
    return kvattn::bench::parse_and_serve(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
