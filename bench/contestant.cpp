// One contestant of compare.py. Each has a process of its own, since ggml and its forks share
// their library names. It answers each line of input with one measurement, as a line of JSON.
#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "bench/ggml_graphs.h"
#include "harness/ceilings.h"

namespace kvattn::bench {
namespace {

struct Options {
  std::string preset, format = "f16", library, plugin;
  int threads = 2;
};

void serve(const std::function<std::string()>& measure) {
  std::puts("{}");  // ready
  std::fflush(stdout);
  for (std::string line; std::getline(std::cin, line); std::fflush(stdout))
    fmt::print("{{{}}}\n", measure());
}

void serve_ceilings(int threads) {
  const std::string variant = kva::Context().info().variant;
  const harness::ReadCeiling read;
  serve([&] {
    return fmt::format(R"("flops": {}, "bytes_per_second": {})",
                       harness::f32_ceiling(variant, threads), read.measure(variant, threads));
  });
}

void serve_attention(const Options& options) {
  harness::Case spec = harness::presets().at(options.preset);
  set_formats(spec, options.format);
  const harness::Workload workload(spec);
  const GgmlGraphs graphs(options.library, options.plugin, options.threads, workload);
  graphs.compute();
  const double error = workload.sampled_error(workload.calls().front().output);
  serve([&] {
    const double seconds = harness::seconds_of([&] { graphs.compute(); }) /
                           static_cast<double>(workload.calls().size());
    return fmt::format(
        R"("seconds": {}, "flops": {}, "bytes_per_second": {}, "streaming": {}, "error": {})",
        seconds, workload.operations() / seconds,
        static_cast<double>(workload.cache_bytes()) / seconds, workload.is_streaming(),
        std::min(error, 1e30));
  });
}

int parse_and_serve(int argc, char** argv) {
  Options options;
  CLI::App app("One contestant of compare.py; without a preset, the machine's ceilings");
  app.add_option("--preset", options.preset)->check(CLI::IsMember(harness::presets()));
  app.add_option("--format", options.format);
  app.add_option("--library", options.library, "A libggml.so");
  app.add_option("--plugin", options.plugin,
                 "Compute on this plug-in, not on the library's CPU backend");
  app.add_option("--threads", options.threads)->check(CLI::Range(1, 1024));
  CLI11_PARSE(app, argc, argv);
  options.preset.empty() ? serve_ceilings(options.threads) : serve_attention(options);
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
