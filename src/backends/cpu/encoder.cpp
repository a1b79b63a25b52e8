#include "backends/cpu/encoder.h"

#include "core/convert.h"
#include "core/float_mode.h"
#include "core/problem.h"

namespace kvattn::cpu {
namespace {

constexpr int kMaxRun = RowEncoder::kMaxRun;

class Encoder {
 public:
  Encoder(const View& values, const View& cache, const Kernels& kernels,
          const Cancellation& cancellation)
      : values_(values),
        cache_(cache),
        format_(*cache.format),
        kernels_(kernels),
        poller_(cancellation) {}

  [[nodiscard]] bool is_surely_encodable() {
    bool sure = true;
    for_each_run([&](const RowIndex& /*at*/, Range columns) {
      const int padded = padded_size(columns.size());
      const float peak = kernels_.greatest_magnitude(staged_.data(), padded);
      sure =
          sure && (format_.is_float() ? stays_finite(format_, &peak, 1) : peak <= kSurelyEncodable);
    });
    return sure;
  }

  void encode_floats() {
    for_each_run([&](const RowIndex& at, Range columns) {
      std::byte* out = cache_.row(at) + format_.row_bytes(columns.begin);
      kernels_.of(format_).encode(staged_.data(), static_cast<int>(columns.size()), &out);
    });
  }

  void encode_blocks() {
    RowEncoder queue(format_, kernels_);
    for_each_row(values_, [&](const RowIndex& at) {
      queue.add_blocks(values_.size, cache_.row(at),
                       [&](Range columns, float* to) { stage(at, columns, to); });
    });
    queue.flush();
  }

 private:
  void stage(const RowIndex& at, Range columns, float* to) {
    poller_.advance(columns.size());
    kernels_.of(*values_.format)
        .to_floats(values_.row(at) + columns.begin * value_bytes_, static_cast<int>(columns.size()),
                   to);
  }

  template <class Visit>
  void for_each_run(Visit visit) {
    for_each_row(values_, [&](const RowIndex& at) {
      for (int64_t run = 0; run < ceil_div(values_.size, kMaxRun); ++run) {
        stage(at, piece(run, kMaxRun, values_.size), staged_.data());
        visit(at, piece(run, kMaxRun, values_.size));
      }
    });
  }

  const View& values_;
  const View& cache_;
  const Format& format_;
  const Kernels& kernels_;
  CancellationPoller poller_;
  int value_bytes_ = values_.format->block_bytes();
  alignas(kCacheLine) std::array<float, kMaxRun> staged_{};
};

}  // namespace

void RowEncoder::add(const float* values, int size, std::byte* row) {
  if (format_.is_float()) return kernels_.of(format_).encode(values, size, &row);
  add_blocks(size, row, [&](Range columns, float* to) {
    std::copy_n(values + columns.begin, columns.size(), to);
  });
}

void RowEncoder::flush() {
  if (waiting_ > 0) kernels_.of(format_).encode(staged_.data(), waiting_, out_.data());
  waiting_ = 0;
}

void encode(const View& values, const View& cache, const Kernels& kernels, const RowLaunch& how) {
  if (values.size == 0) return;
  const FloatMode mode(Subnormals::keep);
  Encoder encoder(values, cache, kernels, how.cancellation);
  const Format& format = *cache.format;
  if ((how.requires_finite || !format.is_float()) && !encoder.is_surely_encodable())
    require_encodable(values, {}, format, how.cancellation);
  if (format.is_float()) return encoder.encode_floats();
  encoder.encode_blocks();
}

bool is_within_bounds(const Bounded& bounded, const Kernels& kernels,
                      const Cancellation& cancellation) {
  const View& values = bounded.rows;
  const auto size = static_cast<int>(values.size);
  alignas(kCacheLine) std::array<float, kMaxHeadSize> row;
  CancellationPoller poller(cancellation);
  uint32_t greatest = 0;
  for_each_row(values, [&](const RowIndex& at) {
    poller.advance(size);
    kernels.of(*values.format).to_floats(values.row(at), size, row.data());
    greatest = std::max(greatest,
                        magnitude_rank(kernels.greatest_magnitude(row.data(), padded_size(size))));
  });
  return greatest < bounded.limit_bits << 1;
}

void store(const Storing& storing, Range tokens, const Kernels& kernels,
           const Cancellation& cancellation) {
  if (storing.cells.size == 0) return;
  const FloatMode mode(Subnormals::keep);
  const View& values = storing.values;
  const auto size = static_cast<int>(storing.cells.size);
  const auto rotated = static_cast<int>(std::max(values.size, storing.cells.size));
  alignas(kCacheLine) std::array<float, kMaxHeadSize> row;
  RowEncoder encoder(*storing.cells.format, kernels);
  CancellationPoller poller(cancellation);
  for_each_row(values, tokens, [&](const RowIndex& at) {
    poller.advance(size);
    kernels.of(*values.format).to_floats(values.row(at), static_cast<int>(values.size), row.data());
    std::fill(row.begin() + values.size, row.begin() + rotated, 0.0F);
    kernels.rotate(row.data(), rotated, storing.transform.rotation, storing.transform.direction);
    encoder.add(row.data(), size, storing.cell(at));
  });
  encoder.flush();
}

}  // namespace kvattn::cpu
