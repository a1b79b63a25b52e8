// NVIDIA's instructions, and the kernels over them. The layouts are those of the PTX ISA, and agree
// with the ones that CUTLASS and ggml state.
#include "instructions.h"

namespace kvattn::simt {
namespace {

Word prmt(Word low, Word high, Word selectors) { return permute_bytes(low, high, selectors, 4); }

// Lane 8m + r names row r of matrix m, of 8 x 8. Each lane gets two values of every matrix.
template <bool Transposed>
struct LoadMatrices {
  const Half* row;
  Words<4> result;

  static void across(Lanes<LoadMatrices> lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      require_aligned(lanes[lane]->row, 16);
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int i) -> Word {
          const int along = lane % 4 * 2 + i;
          return Transposed ? lanes[8 * matrix + along]->row[lane / 4]
                            : lanes[8 * matrix + lane / 4]->row[along];
        };
        lanes[lane]->result[matrix] = at(0) | at(1) << 16;
      }
    }
  }
};

template <bool Transposed>
Words<4> ldmatrix_x4(const Half* row) {
  return with_wave(LoadMatrices<Transposed>{row}).result;
}

struct M16N8K16 {
  static constexpr int kLanes = 32, kAValues = 8, kBValues = 4, kCValues = 4;
  static constexpr bool kMirrored = false, kFlushes = false;
  static Cell a(int lane, int i) {
    return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
  }
  static Cell b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
  static Cell c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
};

std::array<float, 4> mma_m16n8k16(const Words<4>& a, const Words<2>& b, std::array<float, 4> c) {
  return with_wave(MatrixInstruction<M16N8K16>{a, b, c}).c;
}

template <int Bytes>
void cp_async(std::byte* to, const std::byte* from, int count) {
  require_aligned(to, Bytes);
  require_aligned(from, Bytes);
  emulator::require(count >= 0 && count <= Bytes, "a copy's source is larger than the copy");
  emulator::start_copy(to, from, count, Bytes);
}
void cp_async_wait_all() { emulator::finish_copies(); }
void sync_warp() { wave_uniform(0); }

}  // namespace
}  // namespace kvattn::simt

#include "backends/cuda/layer.h"
#include "kernel_table.h"

const kvattn::emulator::Kernels kvattn::emulator::kNvidiaKernels =
    simt::kernel_table<simt::Family::mma, simt::Family::tiled>();
