#include "backends/cpu/encoder.h"

#include "core/convert.h"
#include "core/float_mode.h"
#include "core/problem.h"

namespace kvattn::cpu {
namespace {

constexpr int kMaxRun = kMaxLanes * kMaxBlockValues;

// Rows are short, so the kernel's lanes are filled with the blocks of several.
class BlockQueue {
 public:
  BlockQueue(const Format& format, const Kernels& kernels) : format_(format), kernels_(kernels) {}

  // stage(columns, floats) must give some of the row's values.
  template <class Stage>
  void add(int64_t size, std::byte* row, Stage stage) {
    const int64_t blocks = size / format_.block_values;
    for (int64_t block = 0; block < blocks;) {
      const int64_t end = std::min(blocks, block + kernels_.lanes - waiting_);
      stage(Range{block * format_.block_values, end * format_.block_values},
            &staged_[waiting_ * format_.block_values]);
      for (; block < end; ++block) out_[waiting_++] = row + block * block_bytes_;
      if (waiting_ == kernels_.lanes) flush();
    }
  }

  void flush() {
    if (waiting_ > 0) kernels_.of(format_).encode(staged_.data(), waiting_, out_.data());
    waiting_ = 0;
  }

 private:
  const Format& format_;
  const Kernels& kernels_;
  int block_bytes_ = format_.block_bytes();
  int waiting_ = 0;
  std::array<std::byte*, kMaxLanes> out_{};
  alignas(kCacheLine) std::array<float, kMaxRun> staged_{};
};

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
    BlockQueue queue(format_, kernels_);
    for_each_row(values_, [&](const RowIndex& at) {
      queue.add(values_.size, cache_.row(at),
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

bool store(const Storing& storing, const Kernels& kernels, const Cancellation& cancellation) {
  const FloatMode mode(Subnormals::keep);
  const View& values = storing.values;
  const Format& format = *storing.cells.format;
  const auto size = static_cast<int>(storing.cells.size);
  alignas(kCacheLine) std::array<float, kMaxHeadSize> row;
  BlockQueue queue(format, kernels);
  CancellationPoller poller(cancellation);
  bool finite = true;
  for_each_row(values, [&](const RowIndex& at) {
    poller.advance(size);
    kernels.of(*values.format).to_floats(values.row(at), static_cast<int>(values.size), row.data());
    storing.transform.apply(at.head, {0, size}, values.size, row.data());
    const float peak = kernels.greatest_magnitude(row.data(), padded_size(size));
    finite = finite && (format.is_float()
                            ? stays_finite(format, &peak, 1)
                            : peak <= kSurelyEncodable || stays_finite(format, row.data(), size));
    if (!finite) return;
    std::byte* cell = storing.cell(at);
    if (format.is_float()) return kernels.of(format).encode(row.data(), size, &cell);
    queue.add(size, cell, [&](Range columns, float* to) {
      std::copy_n(&row[columns.begin], columns.size(), to);
    });
  });
  queue.flush();
  return finite;
}

}  // namespace kvattn::cpu
