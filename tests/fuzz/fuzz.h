// What the fuzzer's parts share.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <random>
#include <string_view>

#include "harness/accuracy.h"
#include "harness/targets.h"

namespace kvattn::fuzz {

using namespace harness;

// The fuzzer's bytes, as choices. Bytes of 0 make the plainest call.
class Input {
 public:
  explicit Input(std::span<const uint8_t> bytes) : source_(bytes.data(), bytes.size()) {}

  int64_t between(int64_t least, int64_t most) {
    return source_.ConsumeIntegralInRange(least, most);
  }
  bool one_in(int count) { return between(1, count) == count; }
  template <class Value>
  Value any_of(std::initializer_list<Value> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }
  [[nodiscard]] bool is_spent() { return source_.remaining_bytes() == 0; }

  // The usual value, but now and then one that is near it or far out of range.
  int64_t mostly(int64_t usual);
  float mostly_float(float usual);
  kva_format any_format() { return static_cast<kva_format>(between(1, kva_format_count())); }
  kva_format any_cache_format() {
    return one_in(2) ? static_cast<kva_format>(between(KVA_FORMAT_KV2, KVA_FORMAT_KV5))
                     : any_format();
  }
  kva_format float_format() { return static_cast<kva_format>(between(1, KVA_FORMAT_BF16)); }
  // On any of the instruction sets, with any number of threads.
  const kva::Context& context();

  // Bulk data comes from a seed, which keeps inputs short.
  std::mt19937 engine{};
  float normal() { return normal_(engine); }

 private:
  FuzzedDataProvider source_;
  std::normal_distribution<float> normal_;
};

// A tensor of any layout, in an allocation that ends where it does. One that is too large or has no
// valid shape gets no memory, and so a null handle.
class Operand {
 public:
  enum class Use { read, written };
  Operand() = default;
  Operand(Input& input, kva_format format, const kva::Shape& shape, Use use = Use::read);
  Operand(Operand&&) = default;
  Operand& operator=(Operand&&) = default;

  void fill(const Generator& generate) const;
  // Any bytes, or only such rows as decode to moderate numbers.
  void scramble(Input& input, bool is_moderate) const;
  // Decoded, or empty if it has no memory.
  [[nodiscard]] std::vector<float> values() const;

  kva_tensor tensor{};
  std::vector<std::byte> bytes;
};

// Infinite if any is NaN.
double greatest_magnitude(std::span<const float> values);

// Ends the run, which makes libFuzzer save the input.
void expect(bool holds, std::string_view what);

void attention(Input& input);
void rows(Input& input);
void merge(Input& input);
void cache(Input& input);
void saved_cache(Input& input);

}  // namespace kvattn::fuzz
