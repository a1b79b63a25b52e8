#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/decimal.h"
#include "common/choice.h"
#include "harness/workload.h"

namespace kvattn::cli {
namespace {

// Accepts any letter case, and hands on the usual spelling.
CLI::Validator one_of(const char* what, const Choices& choices) {
  return {[=](std::string& given) {
            given = choices[choose(what, given, choices)];
            return std::string();
          },
          fmt::format("{{{}}}", fmt::join(choices, ","))};
}

// Such as 32768 or 32k.
CLI::Validator positive_count() {
  const std::map<std::string, int64_t> units{{"k", 1 << 10}, {"m", 1 << 20}};
  return (CLI::AsNumberWithUnit(units) & CLI::Range(int64_t{1}, int64_t{1} << 31)).description("");
}

void add_target_options(CLI::App& command, TargetOptions& options, const char* backend_help) {
  command.add_option("-t,--threads", options.threads, "Threads (default: all)")
      ->check(CLI::Range(1, 1024));
  CLI::Option* backend = command.add_option("-b,--backend", options.backend, backend_help);
  command.add_option("--device", options.device, "One of the backend's, as `info` lists them")
      ->needs(backend);
  command.add_option("--variant", options.variant, "One of the backend's, as `info` lists them");
  command.add_flag("--json", options.json, "Print JSON");
}

void add_bench_options(CLI::App& command, BenchOptions& options) {
  Choices presets;
  for (const auto& [name, shape] : harness::presets()) presets.emplace_back(name);
  const CLI::Validator extent = positive_count();
  command
      .add_option("preset,-p,--preset", options.presets,
                  "Named shapes (default: llama-prefill and llama-decode)")
      ->delimiter(',')
      ->transform(one_of("the preset", presets));
  command
      .add_option("-f,--formats", options.formats,
                  "Cache formats, or pairs such as q8_0/q4_0 (default: f16,q8_0,q4_0,turbo3)")
      ->delimiter(',');
  command.add_option("--queries", options.queries, "Queries per call")
      ->delimiter(',')
      ->transform(extent);
  command.add_option("--keys", options.keys, "Tokens in the cache, such as 32k")
      ->delimiter(',')
      ->transform(extent);
  command.add_option("--batches", options.batches, "Sequences")->transform(extent);
  command.add_option("--heads", options.heads, "Query heads")->transform(extent);
  command.add_option("--kv-heads", options.kv_heads, "K and V heads")->transform(extent);
  command.add_option("--head-size", options.head_size, "Values per head")->transform(extent);
  command.add_option("--value-size", options.value_size, "The same for V, if it differs")
      ->transform(extent);
  command
      .add_option("--mask", options.mask,
                  "dense: a causal f16 array, as in llama.cpp; causal: no array")
      ->transform(one_of("--mask", {"dense", "causal", "none"}));
  command
      .add_option("--rows", options.rows,
                  "Find the keys through a row list with this order; dense (the default) has none")
      ->delimiter(',')
      ->transform(one_of("--rows", row_orders()));
  command.add_option("--window", options.window, "The most keys that a query sees")
      ->transform(extent);
  command.add_flag("--exact", options.exact, "Use f32 arithmetic throughout");
  command.add_option("-r,--repeats", options.repeats, "Timed rounds, of which the best counts")
      ->check(CLI::Range(1, 100000))
      ->capture_default_str();
  add_target_options(command, options, "cpu (the default), cuda, hip, vulkan or metal");
}

void add_check_options(CLI::App& command, CheckOptions& options) {
  add_target_options(command, options, "Only cpu, cuda, hip, vulkan or metal");
  command.get_option("--variant")->needs("--backend");
  command.add_option("--family", options.families, "Only these families of cases; see --list")
      ->delimiter(',');
  command
      .add_option("--seconds", options.seconds,
                  "Start no case after this long; those that ran are a sample of all")
      ->check(CLI::Range(0.0, 1e9).description(""));
  command.add_option("--skip", options.skip, "Leave out this many cases, to resume an earlier run")
      ->check(CLI::Range(0, 1 << 30).description(""));
  command.add_flag("--list", options.list, "Show the variants and families, and check nothing");
  command.add_flag("--events", options.events, "Print a line of JSON before and after each case")
      ->excludes("--json", "--list");
}

int parse_and_run(int argc, char** argv) {
  CLI::App app("Flash attention that reads any KV cache format in place", "kvattn");
  app.set_version_flag("--version", std::string("kvattn ") + kva_version());
  app.require_subcommand(0, 1);
  CLI::App* info_command = app.add_subcommand("info", "Show the processor, backends and formats");
  CLI::App* bench_command = app.add_subcommand("bench", "Measure speed, memory and error");
  CLI::App* check_command =
      app.add_subcommand("check", "Compare every available backend with the reference");
  CLI::App* run_command =
      app.add_subcommand("run", "Run a llama.cpp program on kvattn's attention");
  run_command->add_flag("--gpu")->description(
      "Also take attention on CUDA, ROCm and Metal devices");
  run_command->footer("Example: kvattn run -- llama-server -m model.gguf -ctk q8_0 -ctv q4_0");

  CLI::App* advise_command = app.add_subcommand(
      "advise", "Measure which cache formats a GGUF or Hugging Face model can take");
  advise_command->prefix_command()->set_help_flag();

  bool info_json = false;
  info_command->add_flag("--json", info_json, "Print JSON");
  BenchOptions bench_options;
  add_bench_options(*bench_command, bench_options);
  CheckOptions check_options;
  add_check_options(*check_command, check_options);
  for (CLI::App* command : app.get_subcommands({})) read_numbers_as_decimal(*command);

  if (argc > 1 && argv[1][0] != '-') {
    Choices names;
    for (const CLI::App* command : app.get_subcommands({})) names.emplace_back(command->get_name());
    argv[1] = const_cast<char*>(names[choose("the subcommand", argv[1], names)].data());
  }
  // The program's arguments go to it exactly as they are, so the parser never sees them.
  if (argc > 2 && std::string_view(argv[1]) == "run") {
    const bool gpu = std::string_view(argv[2]) == "--gpu";
    char** first = argv + (gpu ? 3 : 2);
    const bool has_separator = *first != nullptr && std::string_view(*first) == "--";
    if (*first == nullptr || has_separator || **first != '-')
      return run({first + (has_separator ? 1 : 0), argv + argc}, gpu);
  }
  CLI11_PARSE(app, argc, argv);
  if (info_command->parsed()) return info(info_json);
  if (bench_command->parsed()) return bench(bench_options);
  if (check_command->parsed()) return check(check_options);
  if (run_command->parsed()) return run({}, false);
  if (advise_command->parsed()) {
    throw std::runtime_error(
        "advise is in the Python package's kvattn command; in the source directory, run: "
        "pip install '.[advise]'");
  }
  fmt::print(stderr, "{}", app.help());
  return 2;
}

}  // namespace
}  // namespace kvattn::cli

int main(int argc, char** argv) {
  try {
    return kvattn::cli::parse_and_run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs("kvattn: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kvattn: %s\n", error.what());
  }
  return 2;
}
