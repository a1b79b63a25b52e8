// A libFuzzer target over the C API. The CPU must refuse what the reference refuses, write nothing
// when it does, and otherwise give the reference's answer.
#include <fmt/format.h>

#include "fuzz.h"

namespace kvattn::fuzz {

int64_t Input::mostly(int64_t usual) {
  if (!one_in(250)) return usual;
  return any_of<int64_t>({0, -1, usual - 1, usual + 1, 2 * usual, 1025, INT32_MAX, INT32_MIN,
                          int64_t{1} << 32, int64_t{1} << 59, INT64_MAX, INT64_MIN});
}

float Input::mostly_float(float usual) {
  if (!one_in(60)) return usual;
  return any_of<float>({0, -usual, 1e-42F, 1e-20F, 1e20F, 3e38F, INFINITY, -INFINITY, NAN});
}

const kva::Context& Input::context() {
  static const std::vector<kva::Context> all = available_contexts(1, KVA_BACKEND_CPU);
  const kva::Context& chosen = all[between(0, 255) % all.size()];
  chosen.set_threads(any_of({1, 1, 2, 5}));
  return chosen;
}

void expect(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "Not so: {}\nThe last error: {}\n", what, kva_last_error());
  std::abort();
}

}  // namespace kvattn::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  using namespace kvattn::fuzz;
  Input input({bytes, count});
  input.engine.seed(input.between(0, 255));
  input.any_of({attention, attention, attention, cache, rows, merge, saved_cache})(input);
  return 0;
}

// With --sample, runs the same random inputs each time, and exits. libFuzzer's own choices follow
// addresses and the timing of threads, so a seed does not repeat them.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  constexpr int kInputs = 1000;
  if (*count != 2 || std::string_view((*arguments)[1]) != "--sample") return 0;
  for (int number = 0; number < kInputs; ++number) {
    std::mt19937 engine(number);
    std::vector<uint8_t> bytes(engine() % 512);
    std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(engine()); });
    fmt::print(stderr, "{} ", number);
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
  std::exit(0);
}
