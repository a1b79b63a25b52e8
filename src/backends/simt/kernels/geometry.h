// A tiling as a kernel sees it: its sizes, its shared memory, and each thread's place.
#pragma once

#include "backends/simt/kernels/tiled.h"

namespace kvattn::simt {
namespace {

// Attention over some of the keys; core/partial.h has the same for the host.
struct Weight {
  float peak;   // the greatest logit
  float total;  // the sum of exp(logit - peak); 0 exactly when no key was seen
};

// What a row needs only now and then, and so keeps in shared memory.
struct RowTerms {
  int64_t mask_offset;
  int begin, end;  // of its window
  // For ALiBi: the key that is nearest to the query's position, and how far that is.
  int nearest;
  float beyond;
  float slope;
  // logit = factor * product + reference_logit + offset, if K's tile is not scaled
  float factor, reference_logit, offset;
  Weight carried;  // from earlier passes
};
static_assert(sizeof(RowTerms) == kRowTermsBytes);

// What the threads that decode a tile tell all the others.
struct Notes {
  int32_t key_peak, value_peak;  // the bits of magnitudes that did not fit
  int32_t has_faulty_values;
  std::array<Word, 4> faulty_keys;
};

// Of a team of waves: the whole group, unless the kernel is specialized.
template <int Index, int Waves = kTilings[Index].waves()>
struct Geometry {
  static constexpr Tiling kTiling = kTilings[Index];
  static constexpr SharedLayout kLayout{kTiling};
  using Matrix = typename MatrixOf<kTiling.family, kTiling.path>::Type;
  using Element = typename Matrix::Element;

  static constexpr int kSize = kTiling.size, kKeys = kTiling.keys, kRows = kTiling.rows();
  static constexpr int kLanes = kTiling.lanes(), kWaves = Waves;
  static constexpr int kThreads = kWaves * kLanes;  // of a team
  static constexpr bool kSpecialized = kTiling.is_specialized();
  static constexpr int kKeyWaves = kTiling.key_waves, kDimWaves = kTiling.dim_waves;
  static constexpr bool kInHalves = kTiling.in_halves(), kStages = kTiling.stages();
  static constexpr bool kTransposesValues = kTiling.transposes_values();
  static constexpr bool kSharedQueries = kTiling.shared_queries;
  static constexpr bool kIsDecode = kTiling.is_decode(), kIsDirect = kTiling.is_direct();

  // Of one wave.
  static constexpr int kRowBlocks = kTiling.row_blocks, kBlockRows = kTiling.block_rows();
  static constexpr int kKeyBlocks = kKeys / kKeyWaves / kBlock;
  static constexpr int kDimBlocks = kSize / kDimWaves / kBlock;
  template <int Blocks>
  using Sums = std::array<std::array<typename Matrix::Sums, Blocks>, kRowBlocks>;
  template <int Blocks>
  using Rows = std::array<std::array<typename Matrix::Rows, Blocks>, kRowBlocks>;
  template <class T>
  using PerRow = std::array<std::array<T, Matrix::kRows>, kRowBlocks>;

  static constexpr int kUnits = kSize / kUnit;
  static constexpr int kStride = kTiling.stride(kSize), kQueryStride = kTiling.query_stride();
  static constexpr int kValueStride = kTiling.stride(kTransposesValues ? kKeys : kSize);
  static constexpr int kScratchBytes = kLayout.scratch_bytes, kResultBytes = kLayout.result_bytes;
  static constexpr int kResultBlockBytes = SharedLayout::result_block_bytes(kTiling);

  static_assert(kLanes == Matrix::kLanes && kKeyBlocks * kKeyWaves * kBlock == kKeys &&
                kDimBlocks * kDimWaves * kBlock == kSize);
  static_assert(kKeys <= 8 * sizeof(Notes::faulty_keys) &&
                sizeof(Notes) <= kLayout.handoffs - kLayout.notes);

  // Among the threads of the team.
  static KVATTN_DEVICE int thread() {
    return kSpecialized ? thread_index() & (kThreads - 1) : thread_index();
  }
  // What follows from this is worked out where it is used, and not ahead of the loop.
  static KVATTN_DEVICE int fresh_thread() { return opaque(thread()) & 1023; }
  static KVATTN_DEVICE void sync() {
    if constexpr (kSpecialized) {
      Matrix::team_barrier(thread_index() / kThreads, kThreads);
    } else {
      barrier();
    }
  }

  // The same, in a specialized kernel, which also tells whether something holds in any thread.
  static KVATTN_DEVICE bool any_in_team(bool holds) {
    return Matrix::any_in_team(thread_index() / kThreads, kThreads, holds);
  }

  template <class T, int Offset>
  static KVATTN_DEVICE T* at() {
    static_assert(Offset % 16 == 0);
    return shared_at<T>(Offset);
  }
  // Only a specialized kernel has a second stage.
  static constexpr int kStageSize = 2 * kKeys * kSize;
  static KVATTN_DEVICE Element* keys(int stage = 0) {
    return at<Element, 0>() + stage * kStageSize;
  }
  static KVATTN_DEVICE Element* values(int stage = 0) {
    return at<Element, kLayout.values>() + stage * kStageSize;
  }
  // In a tile that is not transposed.
  static KVATTN_DEVICE int offset_in_tile(int key, int dim) {
    if constexpr (kSpecialized) {
      return Matrix::template offset_in_tile<kKeys>(key, dim);
    } else {
      return key * kStride + dim;
    }
  }
  static KVATTN_DEVICE Element* queries() { return at<Element, kLayout.queries>(); }
  static KVATTN_DEVICE int query_offset(int row, int dim) {
    if constexpr (kSpecialized && kSharedQueries) {
      return Matrix::template offset_in_tile<kRows>(row, dim);
    } else {
      return row * kQueryStride + dim;
    }
  }
  static KVATTN_DEVICE float* exchange() { return at<float, kLayout.exchange>(); }
  static KVATTN_DEVICE float* results() { return at<float, kLayout.results>(); }
  static KVATTN_DEVICE RowTerms* terms() { return at<RowTerms, kLayout.terms>(); }
  // A bit for each of the group's keys: whether any row sees it, and whether all do, unbiased.
  static KVATTN_DEVICE uint8_t* seen() { return at<uint8_t, kLayout.seen>(); }
  static KVATTN_DEVICE uint8_t* open() { return at<uint8_t, kLayout.open>(); }
  // [key wave][row], once the keys are done.
  static KVATTN_DEVICE Weight* weights() {
    static_assert(kKeyWaves * kRows * sizeof(Weight) <= kLayout.reference - kLayout.seen);
    return at<Weight, kLayout.seen>();
  }
  static KVATTN_DEVICE Half* reference() { return at<Half, kLayout.reference>(); }
  // For each channel, the greatest magnitude of scale * Q over the rows, in bf16.
  static KVATTN_DEVICE Half* query_peaks() { return at<Half, kLayout.query_peaks>(); }
  static KVATTN_DEVICE Notes* notes() { return at<Notes, kLayout.notes>(); }
  static KVATTN_DEVICE int32_t* staged_at() { return at<int32_t, kLayout.staged_at>(); }
  static KVATTN_DEVICE std::byte* staging() { return at<std::byte, kLayout.staging>(); }

  // Where a dimension lies among the columns of the sums.
  static KVATTN_DEVICE int value_position(int dim) {
    const int unit = dim / kUnit;
    if constexpr (kIsDirect) {
      // The inverse of DirectValues::value_unit(). A unit is a column in each half of four blocks.
      const int step = kSize == 64 ? 0 : unit / 16 * 2 + unit / 2 % 2;
      const int column = kSize == 64 ? unit : unit % 16 / 4 * 2 + unit % 2;
      return step * 64 + dim % kUnit * 8 + column;
    }
    // A transposed V has the first value of every unit first, so that its stores spread over banks.
    return kTransposesValues ? dim % kUnit * kUnits + unit : dim;
  }
};

template <class G>
struct Place {
  int wave = G::kInHalves ? wave_uniform(G::thread() / G::kLanes) & 31 : G::thread() / G::kLanes;
  int dim_wave = wave % G::kDimWaves;
  int key_wave = wave / G::kDimWaves % G::kKeyWaves;
  int first_row = wave / (G::kDimWaves * G::kKeyWaves) * G::kRowBlocks * G::kBlockRows;
  int first_key = key_wave * G::kKeyBlocks * kBlock;
  int first_dim = dim_wave * G::kDimBlocks * kBlock;

  // Afresh each time. Otherwise every address that follows from it would keep a register.
  static KVATTN_DEVICE int lane() { return G::fresh_thread() % G::kLanes; }

  [[nodiscard]] KVATTN_DEVICE int row(int block, int i) const {
    return first_row + block * G::kBlockRows + G::Matrix::row(lane(), i);
  }
};

// Calls visit(block, i) for each of a lane's rows.
template <class G, class Visit>
KVATTN_DEVICE void for_lane_rows(Visit visit) {
  KVATTN_UNROLL
  for (int block = 0; block < G::kRowBlocks; ++block) {
    KVATTN_UNROLL
    for (int i = 0; i < G::Matrix::kRows; ++i) visit(block, i);
  }
}

// Calls visit(value, column block, column index) for a lane's part of one row of some sums.
template <class Blocks, class Visit>
KVATTN_DEVICE void for_columns(Blocks& blocks, int i, Visit visit) {
  KVATTN_UNROLL
  for (int block = 0; block < static_cast<int>(blocks.size()); ++block) {
    KVATTN_UNROLL
    for (int column = 0; column < static_cast<int>(blocks[0][0].size()); ++column)
      visit(blocks[block][i][column], block, column);
  }
}

}  // namespace
}  // namespace kvattn::simt
