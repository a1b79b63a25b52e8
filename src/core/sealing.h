// Encoding a whole page of a cache at once, in host memory.
#pragma once

#include <bitset>
#include <vector>

#include "core/cancellation.h"
#include "core/view.h"

namespace kvattn {

using PageBits = std::bitset<kPageTokens>;

// Query moments are kept for blocks of this many channels: the upper triangle of each, row by row.
inline constexpr int64_t kMomentBlock = 128;
constexpr int64_t moment_floats(int64_t size) {
  const auto triangle = [](int64_t side) { return side * (side + 1) / 2; };
  return size / kMomentBlock * triangle(kMomentBlock) + triangle(size % kMomentBlock);
}

struct Sealing {
  // K or V, for every head and token of the page.
  struct Side {
    View exact;
    View rows;     // the result, padded to whole blocks
    int rotation;  // as in Transform
  };
  Side keys, values;  // V's rows are absent if it lies inside K
  // So many first rows are encoded already, and absent from `exact`. They and their mean are in
  // place, and stay as they are unless that mean is far from the new keys.
  int64_t kept = 0;

  View means;        // optional: f16 for each head, after the rotation
  PageBits counted;  // towards the mean

  // For error feedback in K, which is done if `moments` is set. Those are [head][moment_floats].
  View queries;  // a sample for each head and token
  PageBits has_query;
  const float* earlier_moments = nullptr;  // may be null
  float* moments = nullptr;
};

class Sealer {
 public:
  virtual ~Sealer() = default;

  // Every row of `exact` must be encodable with no mean taken off. The result does not depend on
  // the number of threads. `scratch` grows as needed.
  virtual void seal(const Sealing& page, int threads, std::vector<std::byte>& scratch,
                    const Cancellation& cancellation) const = 0;
};

}  // namespace kvattn
