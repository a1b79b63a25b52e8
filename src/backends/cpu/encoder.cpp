#include "backends/cpu/encoder.h"

#include "core/convert.h"
#include "core/float_mode.h"
#include "formats/codec.h"

namespace kvattn::cpu {
namespace {

constexpr int kMaxRun = kMaxLanes * kMaxBlockValues;

class Encoder {
 public:
  Encoder(const View& values, const View& cache, const Kernels& kernels)
      : values_(values), cache_(cache), format_(*cache.format), kernels_(kernels) {}

  [[nodiscard]] bool is_surely_encodable() {
    bool sure = true;
    for_each_run([&](const RowIndex& /*at*/, Range columns) {
      const auto padded = static_cast<int>(round_up(columns.size(), kGroup));
      sure = sure && kernels_.greatest_magnitude(staged_.data(), padded) <= kSurelyEncodable;
    });
    return sure;
  }

  void encode_floats() {
    for_each_run([&](const RowIndex& at, Range columns) {
      std::byte* out = cache_.row(at) + format_.row_bytes(columns.begin);
      kernels_.of(format_).encode(staged_.data(), static_cast<int>(columns.size()), &out);
    });
  }

  // Rows are short, so the kernel's lanes are filled from several.
  void encode_blocks() {
    const int64_t row_blocks = values_.size / format_.block_values;
    const int block_bytes = format_.block_bytes();
    std::array<std::byte*, kMaxLanes> out{};
    int waiting = 0;
    const auto flush = [&] {
      kernels_.of(format_).encode(staged_.data(), std::exchange(waiting, 0), out.data());
    };
    for_each_row(values_, [&](const RowIndex& at) {
      std::byte* row = cache_.row(at);
      for (int64_t block = 0; block < row_blocks;) {
        const int64_t end = std::min(row_blocks, block + kernels_.lanes - waiting);
        stage(at, {block * format_.block_values, end * format_.block_values},
              waiting * format_.block_values);
        for (; block < end; ++block) out[waiting++] = row + block * block_bytes;
        if (waiting == kernels_.lanes) flush();
      }
    });
    if (waiting > 0) flush();
  }

 private:
  void stage(const RowIndex& at, Range columns, int position) {
    kernels_.of(*values_.format)
        .to_floats(values_.row(at) + columns.begin * value_bytes_, static_cast<int>(columns.size()),
                   &staged_[position]);
  }

  template <class Visit>
  void for_each_run(Visit visit) {
    for_each_row(values_, [&](const RowIndex& at) {
      for (int64_t run = 0; run < ceil_div(values_.size, kMaxRun); ++run) {
        stage(at, piece(run, kMaxRun, values_.size), 0);
        visit(at, piece(run, kMaxRun, values_.size));
      }
    });
  }

  const View& values_;
  const View& cache_;
  const Format& format_;
  const Kernels& kernels_;
  int value_bytes_ = values_.format->block_bytes();
  alignas(kCacheLine) std::array<float, kMaxRun> staged_{};
};

}  // namespace

void encode(const View& values, const View& cache, const Kernels& kernels) {
  if (values.size == 0) return;
  const FloatMode mode(Subnormals::keep);
  Encoder encoder(values, cache, kernels);
  if (cache.format->is_float()) {
    encoder.encode_floats();
    return;
  }
  if (!encoder.is_surely_encodable()) require_encodable(values, *cache.format);
  encoder.encode_blocks();
}

}  // namespace kvattn::cpu
