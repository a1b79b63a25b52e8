// Chooses an instruction set for a context, and passes its calls to the engine.
#include "backends/cpu/backend.h"

#include <atomic>
#include <cstdio>

#include "backends/cpu/encoder.h"
#include "backends/cpu/engine.h"
#include "backends/cpu/interleaving.h"
#include "backends/cpu/processor.h"
#include "backends/cpu/sealer.h"
#include "backends/cpu/threads.h"
#include "common/choice.h"
#include "common/left_out.h"
#include "core/error.h"

namespace kvattn::cpu {
namespace {

Target target_of(const InstructionSet& set) {
  constexpr const char* kLeftOut = "this build leaves it out" KVATTN_SEE_INFO;
  const char* unavailable = !set.suits_processor()   ? set.lack
                            : set.kernels == nullptr ? kLeftOut
                                                     : nullptr;
  return {KVA_BACKEND_CPU, "cpu", set.name, unavailable};
}

const InstructionSet& best_available_set() {
  const InstructionSet& best = *std::ranges::find_if(
      instruction_sets(), [](const auto& set) { return target_of(set).unavailable == nullptr; });
  const InstructionSet& native = native_instruction_set();
  static std::atomic_flag has_warned;
  if (&best != &native && !has_warned.test_and_set()) {
    std::fprintf(stderr,
                 "kvattn: this build lacks the %s kernels that suit this processor, and falls back "
                 "to the slower %s ones. Build it on this machine, or with "
                 "`make INSTRUCTION_SETS=all`.\n",
                 native.name, best.name);
  }
  return best;
}

const InstructionSet& choose_instruction_set(const char* variant) {
  const char* source = variant != nullptr ? "variant" : "KVATTN_ISA";
  const std::string_view wanted = variant != nullptr ? variant : variable(source);
  if (wanted.empty()) return best_available_set();
  Choices names;
  for (const InstructionSet& set : instruction_sets()) names.emplace_back(set.name);
  const InstructionSet& set = instruction_sets()[choose(source, wanted, names)];
  if (const char* unavailable = target_of(set).unavailable)
    fail(KVA_UNSUPPORTED, source, " is '", wanted, "', but ", unavailable);
  return set;
}

// Whether one item may take more than about a tenth of a second on the slowest kernels.
bool has_long_items(const Problem& problem, const Plan& plan) {
  constexpr int64_t kMostMultiplications = int64_t{1} << 27;
  const int64_t keys = std::min(problem.keys, plan.keys_per_item);
  const int64_t per_key =
      plan.groups_per_item * plan.rows_per_item * (problem.k.size + problem.v.size);
  return keys > kMostMultiplications / std::max<int64_t>(per_key, 1);
}

class Cpu final : public Backend {
 public:
  explicit Cpu(const kva_context_options& options)
      : set_(choose_instruction_set(options.variant)),
        parallel_for_{options.parallel_for, options.parallel_for_user} {}

  [[nodiscard]] Target target() const override { return target_of(set_); }
  [[nodiscard]] const char* device_name() const override { return name_.c_str(); }
  [[nodiscard]] int threads_for(int requested) const override {
    return requested > 0 ? requested : default_threads();
  }
  [[nodiscard]] int64_t most_decode_queries(int64_t group_size) const override {
    return cpu::most_decode_queries(group_size);
  }

  [[nodiscard]] Plan plan(const Problem& problem, int threads) const override {
    const Tiling tiling(problem, *set_.kernels);
    Plan plan = tiling.plan(threads, problem.batches);
    // Decode may need more than prefill, and a workspace should serve fewer queries too.
    Problem decode = problem;
    decode.queries = std::min(problem.queries, most_decode_queries(problem.group_size));
    plan.workspace_bytes = std::max(workspace_bytes(tiling, plan),
                                    workspace_bytes(Tiling(decode, *set_.kernels), plan));
    return plan;
  }

  void prepare(const Plan& plan) const override {
    const Plan busy{.threads = plan.threads, .items = plan.threads};
    Team(parallel_for_, busy, {}).run([](Team::Member /*member*/) {});
  }

  Outcome run(const Problem& problem, const Plan& plan, const Execution& how) const override {
    if (!problem.has_indices()) return run_as_planned(problem, plan, how);
    // Only now may the sequences' lengths be read, so the items are cut again to fit them.
    Problem actual = problem;
    actual.queries = 0;
    int64_t all_work = 0;
    int64_t most_work = 1;
    for (int64_t batch = 0; batch < problem.batches; ++batch) {
      const int64_t queries = problem.rows(batch).size() / problem.group_size;
      const int64_t work = queries * problem.sequence(batch).keys;
      actual.queries = std::max(actual.queries, queries);
      all_work += work;
      most_work = std::max(most_work, work);
    }
    const int64_t busy = std::max<int64_t>(all_work / most_work, 1);
    return run_as_planned(actual, Tiling(actual, *set_.kernels).plan(plan.threads, busy), how);
  }

  void encode(const View& values, const View& cache, const RowLaunch& how) const override {
    cpu::encode(values, cache, *set_.kernels, how);
  }
  void convert(const View& from, const View& to, const Transform& transform,
               const RowLaunch& how) const override {
    if (transform.rotation == 0 || how.requires_finite ||
        std::max(from.size, to.size) > kMaxHeadSize)
      return convert_plainly(from, to, transform, how);
    share_tokens(from, how, [&](Range tokens, const Cancellation& cancellation) {
      cpu::store({from, transform, to}, tokens, *set_.kernels, cancellation);
    });
  }
  void merge(const Parts& parts, const Destination& destination,
             const RowLaunch& how) const override {
    share_tokens(destination.output, how, [&](Range tokens, const Cancellation& cancellation) {
      merge_plainly(parts, destination, tokens, cancellation);
    });
  }
  [[nodiscard]] bool are_within_bounds(std::span<const Bounded> all,
                                       const RowLaunch& how) const override {
    return std::ranges::all_of(all, [&](const Bounded& one) {
      return cpu::is_within_bounds(one, *set_.kernels, how.cancellation);
    });
  }
  void store(std::span<const Storing> all, std::span<void* const> /*pages*/,
             const RowLaunch& how) const override {
    for (const Storing& one : all)
      cpu::store(one, one.values.all_tokens(), *set_.kernels, how.cancellation);
  }

  [[nodiscard]] const Sealer* sealer() const override { return &sealer_; }
  [[nodiscard]] const PageOrder* uniform_order() const override {
    static constexpr PageOrder kInterleaved{kBlockKeys, interleave, deinterleave};
    return &kInterleaved;
  }

 private:
  // Calls work(tokens, cancellation), which may throw only when cancelled, for all of them.
  template <class Work>
  void share_tokens(const Shape& shape, const RowLaunch& how, Work work) const {
    constexpr int64_t kItemValues = 1 << 14;
    const Range all = shape.all_tokens();
    if (how.threads == 1 || all.size() <= 1) return work(all, how.cancellation);
    const int64_t step = ceil_div(kItemValues, shape.heads * shape.size);
    const Plan plan{.threads = how.threads, .items = ceil_div(all.size(), step)};
    const Outcome outcome =
        Team(parallel_for_, plan, how.cancellation).run([&](Team::Member member) {
          for (int64_t item = member.claim(); item != Team::kNoItem && !member.cancelled();
               item = member.claim())
            work(piece(item, step, all.size()), Cancellation{});
        });
    if (outcome == Outcome::cancelled) fail_as_cancelled();
  }

  [[nodiscard]] Outcome run_as_planned(const Problem& problem, const Plan& plan,
                                       const Execution& how) const {
    Team team(parallel_for_, plan, how.cancellation, has_long_items(problem, plan));
    return cpu::run(Tiling(problem, *set_.kernels), plan, how.workspace, team);
  }

  const InstructionSet& set_;
  ParallelFor parallel_for_;
  PageSealer sealer_{*set_.kernels, parallel_for_};
  std::string name_ = processor_name();
};

}  // namespace

int target_count() { return static_cast<int>(instruction_sets().size()); }

Target target(int index) { return target_of(instruction_sets()[index]); }

std::unique_ptr<Backend> create(const kva_context_options& options) {
  return std::make_unique<Cpu>(options);
}

}  // namespace kvattn::cpu
