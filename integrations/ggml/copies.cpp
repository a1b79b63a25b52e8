#include "copies.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace kvattn::ggml {

void SlotPool::make_room(int64_t count) {
  const int64_t before = size();
  const int64_t after = before + count - std::ssize(free_);
  if (after <= before) return;
  if (after > static_cast<int64_t>(free_.capacity())) free_.reserve(2 * after);
  memory_.resize(after * slot_bytes_ / kAlignment);
  for (int64_t slot = after - 1; slot >= before; --slot) give_back(static_cast<int32_t>(slot));
}

int32_t SlotPool::take() noexcept {
  const int32_t slot = free_.back();
  free_.pop_back();
  return slot;
}

SlotLayout::SlotLayout(const CacheLayer& cache) {
  const auto append = [&](int64_t size) { return std::exchange(bytes, bytes + size); };
  const std::span sides = cache.sides();
  for (size_t i = 0; i < sides.size(); ++i) values[i] = append(2 * sides[i].cell_values);
  for (size_t i = 0; i < sides.size(); ++i) stored[i] = append(sides[i].cell_bytes);
  bytes = (bytes + SlotPool::kAlignment - 1) / SlotPool::kAlignment * SlotPool::kAlignment;
}

LayerCopies::~LayerCopies() {
  for (const Copy& copy : all) pool_.give_back(copy.slot);
}

void LayerCopies::add(const Tensor& write) {
  const int64_t rows = write.sources[0]->extents[1];
  pool_.make_room(rows);
  all.reserve(all.size() + rows);
  for (int64_t row = 0; row < rows; ++row) all.push_back({cell_written(write, row), pool_.take()});
}

bool LayerCopies::fill(const Host& host, const kva::Context& context, const Copy& copy, size_t side,
                       const float* row) const noexcept {
  constexpr int64_t kRun = 512;        // whole blocks of any format
  constexpr float kMostError = 0.25F;  // squared and relative; turbo2's is half of this
  constexpr float kGreatestHalf = 65504;
  const CacheSide& from = cache.sides()[side];
  if (copy.cell < 0 || copy.cell >= from.cells) return false;
  std::byte* stored = pool_.at(copy.slot) + layout_.stored[side];
  auto* halves = reinterpret_cast<uint16_t*>(pool_.at(copy.slot) + layout_.values[side]);
  std::memcpy(stored, from.cell(copy.cell), from.cell_bytes);

  const auto to_floats = host.type_traits(from.type)->to_floats;
  float error = 0;
  float power = 0;
  for (int64_t first = 0; first < from.cell_values; first += kRun) {
    const int64_t count = std::min(kRun, from.cell_values - first);
    std::array<float, kRun> values;
    std::array<float, kRun> decoded;
    std::copy_n(row + first, count, values.data());
    if (from.is_rotated) {
      const kva_tensor run{{.handle = values.data()}, KVA_FORMAT_F32, 1, 1, 1, count};
      if (kva_rotate(context.get(), KVA_ROTATE_TURBO, &run, &run, nullptr) != KVA_OK) return false;
    }
    const std::byte* blocks = from.cell(copy.cell) + first * from.cell_bytes / from.cell_values;
    if (to_floats != nullptr) {
      to_floats(blocks, decoded.data(), count);
    } else {
      std::memcpy(decoded.data(), blocks, count * sizeof(float));
    }
    for (int64_t i = 0; i < count; ++i) {
      if (std::abs(values[i]) > kGreatestHalf) return false;
      error += (values[i] - decoded[i]) * (values[i] - decoded[i]);
      power += values[i] * values[i];
    }
    host.to_halves(values.data(), halves + first, count);
  }
  return error <= kMostError * power;
}

bool LayerCopies::is_current(const Copy& copy) const noexcept {
  const std::byte* stored = pool_.at(copy.slot) + layout_.stored[0];
  // Attention is about to read the values, and slots are too scattered for the processor to guess.
  for (const std::byte* line = pool_.at(copy.slot); line < stored; line += SlotPool::kAlignment)
    __builtin_prefetch(line);
  for (const CacheSide& side : cache.sides()) {
    if (std::memcmp(stored, side.cell(copy.cell), side.cell_bytes) != 0) return false;
    stored += side.cell_bytes;
  }
  return true;
}

bool LayerCopies::check(std::span<Copy> some) const noexcept {
  bool are_current = true;
  for (Copy& copy : some) {
    if (copy.is_seen && !is_current(copy)) are_current = copy.is_usable = false;
  }
  return are_current;
}

kva_tensor LayerCopies::in_place_of(kva_tensor operand, size_t side) const {
  side = std::min(side, cache.sides().size() - 1);
  const CacheSide& from = cache.sides()[side];
  const int64_t start =
      (static_cast<const std::byte*>(operand.data.handle) - from.data) % from.cell_bytes;
  operand.data.handle = pool_.at(0) + layout_.values[side] + 2 * from.values_in(start);
  operand.format = KVA_FORMAT_F16;
  operand.batches = 1;
  operand.tokens = pool_.size();
  operand.batch_stride = 0;
  operand.head_stride = operand.heads == 1 ? 0 : 2 * from.values_in(operand.head_stride);
  operand.token_stride = pool_.slot_bytes();
  return operand;
}

}  // namespace kvattn::ggml
