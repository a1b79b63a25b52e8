// Cache writes on the vector encoders.
#pragma once

#include "backends/cpu/kernels.h"
#include "core/cancellation.h"
#include "core/transform.h"

namespace kvattn::cpu {

// Rows are short, so for a block format the kernel's lanes are filled with the blocks of several.
class RowEncoder {
 public:
  static constexpr int kMaxRun = kMaxLanes * kMaxBlockValues;

  RowEncoder(const Format& format, const Kernels& kernels) : format_(format), kernels_(kernels) {}

  // The values are padded. The row is written by flush() at the latest.
  void add(const float* values, int size, std::byte* row);
  // For a block format. stage(columns, floats) must give some of the row's values.
  template <class Stage>
  void add_blocks(int64_t size, std::byte* row, Stage stage) {
    const int64_t blocks = size / format_.block_values;
    for (int64_t block = 0; block < blocks;) {
      const int64_t end = std::min(blocks, block + kernels_.lanes - waiting_);
      stage(Range{block * format_.block_values, end * format_.block_values},
            &staged_[waiting_ * format_.block_values]);
      for (; block < end; ++block) out_[waiting_++] = row + block * block_bytes_;
      if (waiting_ == kernels_.lanes) flush();
    }
  }
  void flush();

 private:
  const Format& format_;
  const Kernels& kernels_;
  int block_bytes_ = format_.block_bytes();
  int waiting_ = 0;
  std::array<std::byte*, kMaxLanes> out_{};
  alignas(kCacheLine) std::array<float, kMaxRun> staged_{};
};

void encode(const View& values, const View& cache, const Kernels& kernels, const RowLaunch& how);

// As their namesakes in core/convert.h, for rows of up to kMaxHeadSize floats.
bool is_within_bounds(const Bounded& bounded, const Kernels& kernels,
                      const Cancellation& cancellation);
// For some of the values' all_tokens().
void store(const Storing& storing, Range tokens, const Kernels& kernels,
           const Cancellation& cancellation);

}  // namespace kvattn::cpu
