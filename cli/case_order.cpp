#include "cli/case_order.h"

#include <map>
#include <numbers>
#include <numeric>

namespace kvattn::cli {
namespace {

// Steps of the golden ratio leave the most even gaps at every length. A step that shares no factor
// with the count reaches every case, and takes in turn the values of the loops that made the list.
size_t stride_for(size_t count) {
  auto stride = static_cast<size_t>(static_cast<double>(count) / std::numbers::phi);
  while (std::gcd(stride, count) != 1) ++stride;
  return stride;
}

}  // namespace

std::vector<CaseIndex> case_order(std::span<const harness::Family> families, bool interleaved) {
  std::multimap<double, CaseIndex> by_progress;  // equal keys keep their order
  for (size_t family = 0; family < families.size(); ++family) {
    const size_t count = families[family].cases.size();
    const size_t stride = stride_for(count);
    for (size_t step = 0; step < count; ++step) {
      const double progress = static_cast<double>(step) / static_cast<double>(count);
      // The first in a list tends to be the most trivial, so it comes last.
      const CaseIndex index{family, (step + 1) * stride % count};
      by_progress.emplace(interleaved ? progress : 0, index);
    }
  }
  std::vector<CaseIndex> order;
  order.reserve(by_progress.size());
  for (const auto& [progress, index] : by_progress) order.push_back(index);
  return order;
}

}  // namespace kvattn::cli
