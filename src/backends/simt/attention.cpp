#include "backends/simt/attention.h"

#include <cstdio>

#include "backends/simt/operands.h"
#include "core/error.h"

namespace kvattn::simt {
namespace {

constexpr int64_t kMaxSize = std::ranges::max(kTilings, {}, &Tiling::size).size;
constexpr int64_t kMaxSplits = kUtilityThreads;  // the merge gives each a thread
constexpr int64_t kMaxLaunchGroups = 1 << 20;
// What one unit does in a launch: some tens of milliseconds, far below any driver's watchdog.
constexpr int64_t kUnitMatrixOperations = int64_t{1} << 35;
constexpr int64_t kUnitPlainOperations = int64_t{1} << 32;

int64_t rows_per_group(const Problem& problem) { return problem.q.tokens * problem.group_size; }

int staging_stride(const Problem& problem) {
  return staged_row_bytes(static_cast<int>(std::max(problem.k.row_bytes(), problem.v.row_bytes())));
}

int shared_bytes(const Tiling& tiling, const Problem& problem) {
  return SharedLayout(tiling).staging +
         (tiling.stages() ? tiling.keys * staging_stride(problem) : 0);
}

// Such as "prefill-128x64", for rows and keys.
const char* engine_name(int kernel) {
  static const auto names = [] {
    std::array<std::array<char, 32>, kTilings.size()> all{};
    for (size_t i = 0; i < all.size(); ++i) {
      std::snprintf(all[i].data(), all[i].size(), "%s-%dx%d",
                    kTilings[i].is_decode() ? "decode" : "prefill", kTilings[i].rows(),
                    kTilings[i].keys);
    }
    return all;
  }();
  return names[kernel].data();
}

// The most tiles that one item's windows can touch.
int64_t tiles_in_reach(const Tiling& tiling, const Problem& problem) {
  const int64_t reach = std::min(problem.window_left, problem.keys) +
                        std::min(problem.window_right, problem.keys) + tiling.rows();
  return std::min(ceil_div(reach, tiling.keys) + 1, ceil_div(problem.keys, tiling.keys));
}

Cache cache_of(const View& view, const Problem& problem) {
  return {operand_of(view), shape_of(*view.format), static_cast<int>(problem.groups() / view.heads),
          static_cast<int>(view.row_bytes()), alignment_of(view)};
}

bool values_in_keys(const View& k, const View& v) {
  return v.data == k.data && v.format == k.format && v.heads == k.heads && v.size <= k.size &&
         v.batch_stride == k.batch_stride && v.head_stride == k.head_stride &&
         v.token_stride == k.token_stride;
}

AttentionArguments arguments_of(const Problem& problem) {
  const int64_t batches = std::max<int64_t>(problem.q.batches, 1);
  small("the number of heads", problem.q.heads);
  small("queries times the heads of a group", rows_per_group(problem));
  return {
      .q = operand_of(problem.q),
      .mask = operand_of(problem.mask),
      .logit_offsets = operand_of(problem.logit_offsets),
      .k = cache_of(problem.k, problem),
      .v = cache_of(problem.v, problem),
      .destination = destination_of({problem.output, problem.log_sum_exp, problem.sinks}),
      .sequences = {indices_of(problem.key_lengths), indices_of(problem.query_positions),
                    indices_of(problem.key_positions), indices_of(problem.block_table),
                    small("the number of keys", problem.keys), static_cast<int>(problem.k.tokens),
                    static_cast<int>(problem.block_table.count / batches)},
      .items = {.batches = small("the number of batches", batches),
                .groups = static_cast<int>(problem.groups()),
                .group_size = static_cast<int>(problem.group_size),
                .queries = static_cast<int>(problem.q.tokens)},
      .mask_batches = static_cast<int>(problem.mask.batches),
      .mask_heads = static_cast<int>(problem.mask.heads),
      .window_left = problem.window_left,
      .window_right = problem.window_right,
      .scale = problem.scale,
      .softcap = problem.softcap,
      .alibi_max_bias = problem.alibi_max_bias,
      .staged_row_bytes = staging_stride(problem),
      .values_in_keys = values_in_keys(problem.k, problem.v)};
}

Refusal check_indices(const Gpu& gpu, const Problem& problem, const Sequences& sequences,
                      void* queue) {
  if (!problem.key_lengths && !problem.query_positions && !problem.block_table) return nullptr;
  CheckArguments check{sequences,    0,           problem.k.batches,
                       kMaxPosition, gpu.fault(), gpu.new_refusal(queue)};
  for (; check.first_batch < problem.q.batches; check.first_batch += kMaxLaunchGroups) {
    gpu.launch_utility(kCheck, std::min(kMaxLaunchGroups, problem.q.batches - check.first_batch),
                       check, queue);
  }
  return check.refusal;
}

}  // namespace

void require_supported(const Problem& problem) {
  for (const View* cache : {&problem.k, &problem.v}) {
    if (cache->size > kMaxSize) {
      fail(KVA_UNSUPPORTED, cache->name, " has head size ", cache->size, "; on a GPU the limit is ",
           kMaxSize);
    }
  }
  arguments_of(problem);
}

bool suits(const Tiling& tiling, const Problem& problem, const DeviceFacts& device) {
  return tiling.size >= std::max(problem.k.size, problem.v.size) &&
         tiling.is_decode() == (rows_per_group(problem) <= kBlock) &&
         shared_bytes(tiling, problem) <= device.shared_bytes;
}

// The workspace holds as many slots as the call could ever use, whatever its keys.
Plan plan_attention(const Gpu& gpu, const Problem& problem, int kernel) {
  const Tiling& tiling = kTilings[kernel];
  const int64_t resident = gpu.resident_groups(kernel, shared_bytes(tiling, problem));
  const int64_t item_rows = std::clamp<int64_t>(rows_per_group(problem), 1, tiling.rows());
  const int64_t items =
      problem.q.batches * problem.groups() * ceil_div(rows_per_group(problem), item_rows);
  const int64_t slot_bytes = item_rows * (kSlotHeader + problem.v.size) * 4;
  const int64_t room = (kMaxWorkspaceBytes - 4) / slot_bytes;
  const int64_t most_splits =
      std::clamp<int64_t>(std::min(resident, room) / std::max<int64_t>(items, 1), 1, kMaxSplits);
  const int64_t slots = std::min(room, items * most_splits);

  const int64_t tiles = std::max<int64_t>(tiles_in_reach(tiling, problem), 1);
  const int64_t splits = std::min(most_splits, ceil_div(tiles * tiling.keys, kLeastSplitKeys));
  const int64_t passes = ceil_div(tiles * tiling.keys, splits * tiling.span());
  const int64_t keys = ceil_div(tiles, splits * passes) * tiling.keys;

  const int64_t budget =
      gpu.facts().units * (tiling.in_halves() ? kUnitMatrixOperations : kUnitPlainOperations);
  int64_t groups = std::min(kMaxLaunchGroups, budget / (keys * tiling.rows() * 4 * tiling.size));
  if (splits * passes > 1) groups = std::min(groups, slots);
  if (groups < items * splits && groups > resident) groups = round_down(groups, resident);

  const char* arithmetic = tiling.in_halves() ? "f16" : "f32";
  return {.engine = engine_name(kernel),
          .key_arithmetic = arithmetic,
          .value_arithmetic = arithmetic,
          .workspace_bytes = slots * slot_bytes + 4,  // with room to align it
          .rows_per_item = item_rows,
          .keys_per_item = keys,
          .key_splits = splits,
          .items = items * splits,
          .kernel = kernel,
          .items_per_launch = std::max<int64_t>(groups / splits, 1),
          .passes = passes};
}

Outcome launch_attention(const Gpu& gpu, const Problem& problem, const Plan& plan,
                         const Execution& how) {
  if (plan.items == 0) return Outcome::finished;
  const Tiling& tiling = kTilings[plan.kernel];
  AttentionArguments call = arguments_of(problem);
  call.refusal = check_indices(gpu, problem, call.sequences, how.queue);
  call.passes = static_cast<int>(plan.passes);
  Items& items = call.items;
  items.item_rows = static_cast<int>(plan.rows_per_item);
  items.items_per_group = static_cast<int>(ceil_div(rows_per_group(problem), plan.rows_per_item));
  items.splits = static_cast<int>(plan.key_splits);
  items.slots =
      reinterpret_cast<float*>(how.workspace + -reinterpret_cast<uintptr_t>(how.workspace) % 4);

  for (const int64_t end = plan.items / plan.key_splits; items.first < end;
       items.first += items.count) {
    items.count = static_cast<int>(std::min(plan.items_per_launch, end - items.first));
    for (call.pass = 0; call.pass < call.passes; ++call.pass) {
      if (how.cancellation.requested()) return Outcome::cancelled;
      gpu.launch({plan.kernel, items.count * items.splits, tiling.threads(),
                  shared_bytes(tiling, problem), &call, sizeof call},
                 how.queue);
    }
    if (items.splits == 1) continue;
    gpu.launch_utility(kMergeSplits, items.count * plan.rows_per_item,
                       MergeSplitsArguments{items, call.destination, call.refusal}, how.queue);
  }
  return Outcome::finished;
}

}  // namespace kvattn::simt
