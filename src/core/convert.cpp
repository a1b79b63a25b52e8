#include "core/convert.h"

#include "core/backend.h"
#include "core/error.h"
#include "core/float_mode.h"
#include "core/integers.h"
#include "formats/codec.h"

namespace kvattn {
namespace {

// A run of a row's values, decoded: a whole number of blocks in any format.
struct Run {
  RowIndex at;
  Range columns;
  float* values;
};

template <class Visit>
void for_each_run(const View& from, const Transform& transform, int64_t size,
                  const Cancellation& cancellation, Visit visit) {
  static_assert(kRotationValues == kMaxBlockValues, "a run must be whole rotations");
  if (size == 0) return;
  const FloatMode mode(Subnormals::keep);
  std::array<float, kMaxBlockValues> values{};
  CancellationPoller poller(cancellation);
  for_each_row(from, [&](const RowIndex& at) {
    for (int64_t run = 0; run < ceil_div(size, kMaxBlockValues); ++run) {
      poller.advance(kMaxBlockValues);
      const Range given = piece(run, kMaxBlockValues, from.size);
      decode_row(*from.format, from.row(at) + from.format->row_bytes(given.begin), given.size(),
                 values.data());
      transform.apply(piece(run, kMaxBlockValues, std::max(size, from.size)), from.size,
                      values.data());
      visit(Run{at, piece(run, kMaxBlockValues, size), values.data()});
    }
  });
}

void store(const Run& run, const Format& format, std::byte* row) {
  encode_row(format, run.values, run.columns.size(), row + format.row_bytes(run.columns.begin));
}

void check_pair(const View& from, const View& to) {
  require_shape(to, from);
  require_writable(to);
  require_same_or_apart(to, from);
}

void require_encodable(const Run& run, const Format& format) {
  if (format.is_float()) {
    uint32_t greatest = 0;
    for (int64_t i = 0; i < run.columns.size(); ++i)
      greatest = std::max(greatest, magnitude_rank(run.values[i]));
    if (greatest < overflow_bits(format) << 1) return;
  }
  for (int64_t first = 0; first < run.columns.size(); first += format.block_values) {
    const float* block = run.values + first;
    if (stays_finite(format, block, format.block_values)) continue;
    const float* worst =
        std::ranges::max_element(block, block + format.block_values, {}, magnitude_rank);
    refuse_to_encode(format, *worst, run.at, run.columns.begin + (worst - run.values));
  }
}

}  // namespace

void refuse_to_encode(const Format& format, float value, const RowIndex& at, int64_t index) {
  fail(KVA_INVALID_ARGUMENT, "values holds ", value, " at batch ", at.batch, ", head ", at.head,
       ", token ", at.token, ", index ", index, "; ", format.name, " needs finite values",
       format.is_float() ? " within its range" : " whose block scale fits f16");
}

void convert_plainly(const View& from, const View& to, const Transform& transform,
                     const RowLaunch& how) {
  if (how.requires_finite || !to.format->is_float())
    require_encodable(from, transform, *to.format, how.cancellation);
  for_each_run(from, transform, to.size, how.cancellation,
               [&](const Run& run) { store(run, *to.format, to.row(run.at)); });
}

bool is_within_bounds(const Bounded& bounded, const Cancellation& cancellation) {
  uint32_t greatest = 0;
  for_each_run(bounded.rows, {}, bounded.rows.size, cancellation, [&](const Run& run) {
    for (int64_t i = 0; i < run.columns.size(); ++i)
      greatest = std::max(greatest, magnitude_rank(run.values[i]));
  });
  return greatest < bounded.limit_bits << 1;
}

void store_plainly(const Storing& storing, const Cancellation& cancellation) {
  for_each_run(storing.values, storing.transform, storing.cells.size, cancellation,
               [&](const Run& run) { store(run, *storing.cells.format, storing.cell(run.at)); });
}

void require_encodable(const View& values, const Transform& transform, const Format& format,
                       const Cancellation& cancellation) {
  for_each_run(values, transform, values.size, cancellation,
               [&](const Run& run) { require_encodable(run, format); });
}

void encode(const Backend& backend, const kva_tensor& values, const kva_tensor& cache,
            const RowLaunch& how) {
  const View from = view_of("values", values, backend.handles());
  const View to = view_of("cache", cache, backend.handles());
  require_float(from);
  check_pair(from, to);
  backend.encode(from, to, how);
}

void decode(const Backend& backend, const kva_tensor& cache, const kva_tensor& values,
            const RowLaunch& how) {
  const View from = view_of("cache", cache, backend.handles());
  const View to = view_of("values", values, backend.handles());
  require_float(to);
  check_pair(from, to);
  backend.convert(from, to, {}, how);
}

void rotate(const Backend& backend, kva_rotation rotation, const kva_tensor& from,
            const kva_tensor& to, const RowLaunch& how) {
  require_known(rotation, KVA_ROTATE_TURBO, KVA_ROTATE_TURBO_INVERSE, "rotation is ", rotation,
                "; use KVA_ROTATE_TURBO or KVA_ROTATE_TURBO_INVERSE");
  const View input = view_of("from", from, backend.handles());
  const View output = view_of("to", to, backend.handles());
  require_float(input);
  require_float(output);
  require(input.size % kRotationValues == 0, "from has size ", input.size,
          ", but the rotation works on runs of ", kRotationValues, "; pad it with zeros to ",
          round_up(input.size, kRotationValues));
  check_pair(input, output);
  const Direction direction =
      rotation == KVA_ROTATE_TURBO ? Direction::forward : Direction::inverse;
  backend.convert(input, output, {.rotation = kRotationValues, .direction = direction}, how);
}

}  // namespace kvattn
