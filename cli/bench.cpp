#include <fmt/format.h>
#include <unistd.h>

#include <cmath>
#include <list>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/progress_line.h"
#include "common/backends.h"
#include "harness/ceilings.h"
#include "harness/workload.h"

namespace kvattn::cli {
namespace {

using harness::Case;
using Json = nlohmann::ordered_json;
constexpr double kMebibyte = 1 << 20;

Case with_overrides(Case shape, const BenchOptions& options) {
  shape.batches = options.batches.value_or(shape.batches);
  shape.heads = options.heads.value_or(shape.heads);
  shape.kv_heads = options.kv_heads.value_or(shape.kv_heads);
  shape.key_size = options.head_size.value_or(shape.key_size);
  shape.value_size = options.value_size.value_or(options.head_size.value_or(shape.value_size));
  shape.v_inside_k = shape.v_inside_k && shape.value_size <= shape.key_size;
  if (options.mask) {
    shape.mask = options.mask == "dense" ? harness::Mask::causal : harness::Mask::none;
    shape.window = options.mask == "causal" ? KVA_WINDOW_CAUSAL : KVA_WINDOW_ALL;
  }
  if (options.window && shape.mask == harness::Mask::causal) {
    shape.mask_reach = *options.window;
  } else if (options.window) {
    shape.window = KVA_WINDOW_SLIDING;
    shape.window_left = *options.window - 1;
  }
  return shape;
}

std::vector<Case> shapes_of(const BenchOptions& options) {
  std::vector<std::string> names = options.presets;
  if (names.empty()) names = {"llama-prefill", "llama-decode"};
  if (options.presets.empty() && !options.queries.empty()) names.resize(1);
  std::vector<Case> shapes;
  for (const std::string& name : names) {
    Case shape = with_overrides(harness::presets().at(name), options);
    for (const int64_t keys : options.keys.empty() ? std::vector{shape.keys} : options.keys) {
      for (const int64_t queries :
           options.queries.empty() ? std::vector{shape.queries} : options.queries) {
        shape.keys = keys;
        shape.queries = queries;
        shapes.push_back(shape);
      }
    }
  }
  return shapes;
}

// Without a list, those of the usual formats that the head sizes allow.
std::vector<Case> in_each_format(Case shape, const BenchOptions& options) {
  const std::vector<std::string>& named = options.formats;
  const std::vector<std::string> usual{"f16", "q8_0", "q4_0", "turbo3"};
  std::vector<Case> cases;
  for (const std::string& pair : named.empty() ? usual : named) {
    Case spec = shape;
    set_formats(spec, pair);
    const int64_t block = kva::describe(spec.k_format).block_values;
    if (named.empty() && (shape.key_size % block != 0 || shape.value_size % block != 0)) continue;
    for (const std::string& order : options.rows) {
      spec.rows = static_cast<harness::Rows>(choose("--rows", order, row_orders()));
      cases.push_back(spec);
    }
  }
  return cases;
}

// Refuses a shape before anything is allocated for it.
void check_shape(const kva::Context& context, std::span<const Case> cases) {
  double bytes = 0;
  for (const Case& spec : cases) {
    const auto tensor = [&](kva_format format, int64_t heads, int64_t tokens, int64_t size) {
      const kva_tensor result = kva::tensor(nullptr, format, {spec.batches, heads, tokens, size});
      bytes += static_cast<double>(result.batches) * static_cast<double>(result.batch_stride);
      return result;
    };
    if (spec.mask != harness::Mask::none) tensor(spec.mask_format, 1, spec.queries, spec.keys);
    static_cast<void>(context.plan(
        kva::attention(tensor(spec.q_format, spec.heads, spec.queries, spec.key_size),
                       tensor(spec.k_format, spec.kv_heads, spec.keys, spec.key_size),
                       tensor(spec.v_format, spec.kv_heads, spec.keys, spec.value_size),
                       tensor(KVA_FORMAT_F32, spec.heads, spec.queries, spec.value_size))));
  }
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes > memory) {
    throw std::runtime_error(
        fmt::format("the operands need {:.0f} MiB, but this machine has {:.0f} MiB",
                    bytes / kMebibyte, memory / kMebibyte));
  }
}

class Bench {
 public:
  explicit Bench(const BenchOptions& options)
      : options_(options),
        context_({.struct_size = sizeof(kva_context_options),
                  .backend = backend_named("--backend", options.backend.value_or("cpu")),
                  .device = options.device.value_or(0),
                  .variant = options.variant ? options.variant->c_str() : nullptr,
                  .threads = options.threads,
                  .allow_software = options.device ? 1 : 0}),
        on_gpu_(context_.info().memory != KVA_MEMORY_HOST) {}

  [[nodiscard]] const kva::Context& context() const { return context_; }

  // The formats and the ceiling take turns, so that all meet the same noise.
  Json measure(std::span<const Case> cases) {
    ProgressLine progress;
    std::list<Contestant> contestants;
    for (const Case& spec : cases) {
      progress.show("filling a cache in " + harness::pair_name(spec.k_format, spec.v_format));
      contestants.emplace_back(context_, spec, options_.exact);
    }
    const bool streaming = contestants.front().workload.is_streaming();
    Ceilings ceilings;
    for (int round = 1; round <= options_.repeats; ++round) {
      for (Contestant& contestant : contestants) {
        progress.show(
            fmt::format("round {} of {}: {}", round, options_.repeats,
                        harness::pair_name(contestant.spec.k_format, contestant.spec.v_format)));
        raise_ceilings(ceilings, streaming);
        contestant.seconds = std::min(contestant.seconds, seconds_per_call(contestant));
      }
    }
    progress.show("checking the answers");
    const Case& shape = cases.front();
    Json report{{"batches", shape.batches},
                {"heads", shape.heads},
                {"kv_heads", shape.kv_heads},
                {"head_size", shape.key_size},
                {"value_size", shape.value_size},
                {"queries", shape.queries},
                {"keys", shape.keys},
                {"causal", shape.mask == harness::Mask::causal || shape.window != KVA_WINDOW_ALL},
                {"v_inside_k", shape.v_inside_k}};
    for (const auto& [name, ceiling] : {std::pair{"read_ceiling_gb_per_s", ceilings.read},
                                        {"f32_ceiling_gflops", ceilings.f32},
                                        {"int16_ceiling_gflops", ceilings.int16}}) {
      if (ceiling > 0) report[name] = ceiling / 1e9;
    }
    for (Contestant& contestant : contestants)
      report["results"].push_back(result_of(contestant, ceilings));
    return report;
  }

 private:
  struct Contestant {
    Contestant(const kva::Context& context, const Case& given, bool exact)
        : spec(given), workload(given), copies(context) {
      for (const kva_attention& call : workload.calls()) {
        calls.push_back(copies.of(call));
        calls.back().precision = exact ? KVA_PRECISION_EXACT : KVA_PRECISION_DEFAULT;
      }
    }
    Case spec;
    harness::Workload workload;
    harness::DeviceCopies copies;
    std::vector<kva_attention> calls;
    double seconds = INFINITY;
  };

  // Bytes or operations per second; 0 where there is none, as for a GPU's matrix units.
  struct Ceilings {
    double read = 0, f32 = 0, int16 = 0;
  };

  void raise_ceilings(Ceilings& best, bool streaming) {
    if (on_gpu_) {
      if (streaming) best.read = std::max(best.read, harness::copy_ceiling(context_));
      return;
    }
    const kva_context_info cpu = context_.info();
    best.f32 = std::max(best.f32, harness::f32_ceiling(cpu.variant, cpu.threads));
    best.int16 = std::max(best.int16, harness::int16_ceiling(cpu.variant, cpu.threads));
    if (!streaming) return;
    if (!read_ceiling_) read_ceiling_.emplace();
    best.read = std::max(best.read, read_ceiling_->measure(cpu.variant, cpu.threads));
  }

  // A GPU's queue is kept full for some milliseconds, so that waiting for it adds little.
  [[nodiscard]] double seconds_per_call(const Contestant& contestant) const {
    context_.prepare(contestant.calls.front());
    const auto seconds_for = [&](int rounds) {
      const double seconds = harness::seconds_of([&] {
        for (int round = 0; round < rounds; ++round) {
          for (const kva_attention& call : contestant.calls) context_.attend(call);
        }
        context_.synchronize();
      });
      return seconds / rounds;
    };
    double seconds = seconds_for(1);
    if (on_gpu_ && seconds < 0.01) seconds = seconds_for(static_cast<int>(0.02 / seconds));
    return seconds / static_cast<double>(contestant.calls.size());
  }

  [[nodiscard]] Json result_of(Contestant& contestant, const Ceilings& ceilings) const {
    const harness::Workload& workload = contestant.workload;
    const kva_plan plan = context_.plan(contestant.calls.front());
    contestant.copies.fetch(workload.calls().front().output);
    const double operations = workload.operations() / contestant.seconds;
    const double bytes = static_cast<double>(workload.cache_bytes()) / contestant.seconds;
    const auto share = [](double rate, double ceiling) { return ceiling > 0 ? rate / ceiling : 0; };
    const auto known = [](double value) { return value > 0 ? Json(value) : Json(); };
    const double of_reading = share(bytes, ceilings.read);
    const double of_arithmetic =
        share(operations, ceilings.int16 > 0 ? ceilings.int16 : ceilings.f32);
    return {{"format", harness::pair_name(contestant.spec.k_format, contestant.spec.v_format)},
            {"rows", row_orders()[static_cast<int>(contestant.spec.rows)]},
            {"kernel", plan.kernel},
            {"milliseconds", contestant.seconds * 1e3},
            {"gflops", operations / 1e9},
            {"gb_per_s", bytes / 1e9},
            {"share_of_ceiling",
             known(workload.is_streaming() ? of_reading : share(operations, ceilings.f32))},
            {"share_of_roofline", known(std::max(of_reading, of_arithmetic))},
            {"cache_bytes", workload.cache_bytes()},
            {"caches", workload.calls().size()},
            {"workspace_bytes", plan.workspace_bytes},
            {"error", workload.sampled_error(workload.calls().front().output)},
            {"error_bound", harness::error_bound(contestant.calls.front(), contestant.spec.data)}};
  }

  const BenchOptions& options_;
  kva::Context context_;
  bool on_gpu_;
  std::optional<harness::ReadCeiling> read_ceiling_;
};

void print_table(const Json& shape) {
  const auto number = [](const Json& object, const char* name) {
    return object.at(name).get<double>();
  };
  fmt::print("\nqueries {}, keys {}, heads {}/{} of size {}/{}, batch {}", number(shape, "queries"),
             number(shape, "keys"), number(shape, "heads"), number(shape, "kv_heads"),
             number(shape, "head_size"), number(shape, "value_size"), number(shape, "batches"));
  if (const char* read = "read_ceiling_gb_per_s"; shape.contains(read))
    fmt::print("; read ceiling {:.1f} GB/s", number(shape, read));
  for (const std::string type : {"int16", "f32"}) {
    const std::string name = type + "_ceiling_gflops";
    if (!shape.contains(name)) continue;
    fmt::print("; {} ceiling {:.1f} GFLOP/s", type, number(shape, name.c_str()));
    break;
  }
  fmt::print("\n");
  fmt::print("{:<15} {:>9} {:>8} {:>7} {:>11} {:>10} {:>14} {:>8}\n", "format", "ms", "GFLOP/s",
             "GB/s", "of roofline", "cache MiB", "workspace MiB", "error");
  for (const Json& row : shape.at("results")) {
    fmt::print("{:<15} {:>9.3f} {:>8.1f} {:>7.2f} {:>11} {:>10.1f} {:>14.2f} {:>8.1e}{}\n",
               row.at("format").get<std::string>(), number(row, "milliseconds"),
               number(row, "gflops"), number(row, "gb_per_s"),
               row.at("share_of_roofline").is_null()
                   ? ""
                   : fmt::format("{:.0f}%", 100 * number(row, "share_of_roofline")),
               number(row, "cache_bytes") / kMebibyte, number(row, "workspace_bytes") / kMebibyte,
               number(row, "error"),
               row.at("rows") == "dense" ? "" : "  " + row.at("rows").get<std::string>() + " rows");
  }
  std::fflush(stdout);
}

}  // namespace

int bench(const BenchOptions& options) {
  Bench bench(options);
  std::vector<std::vector<Case>> contests;
  for (const Case& shape : shapes_of(options)) {
    check_shape(bench.context(), contests.emplace_back(in_each_format(shape, options)));
  }
  const kva_context_info on = bench.context().info();
  Json report{{"backend", on.backend_name},
              {"variant", on.variant},
              {"device_name", on.device_name},
              {"threads", on.threads}};
  if (!options.json) fmt::print("{}; {}; threads: {}\n", on.device_name, on.variant, on.threads);
  for (const std::vector<Case>& cases : contests) {
    const Json& shape = report["shapes"].emplace_back(bench.measure(cases));
    if (!options.json) print_table(shape);
  }
  if (options.json) fmt::print("{}\n", report.dump(2));
  return 0;
}

}  // namespace kvattn::cli
