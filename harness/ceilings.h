// What the machine can do at best. Each call takes one short measurement.
#pragma once

#include <kvattn/kvattn.hpp>

#include <chrono>
#include <cstdint>
#include <string_view>
#include <vector>

namespace kvattn::harness {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Operations per second in independent f32 multiply-adds, with a CPU variant's widest vectors.
double f32_ceiling(std::string_view variant, int threads);

// The same in int16: vpdpwssd, or vpmaddwd and an add. 0 if the variant has neither.
double int16_ceiling(std::string_view variant, int threads);

// Bytes per second in a streaming read of 512 MiB.
class ReadCeiling {
 public:
  [[nodiscard]] double measure(std::string_view variant, int threads) const;

 private:
  std::vector<uint64_t> words_ = std::vector<uint64_t>((size_t{512} << 20) / sizeof(uint64_t), 1);
};

// Bytes per second, read and written, of a copy within a GPU's memory.
double copy_ceiling(const kva::Context& context);

}  // namespace kvattn::harness
