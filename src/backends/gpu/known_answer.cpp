#include "backends/gpu/known_answer.h"

#include <cstdio>
#include <numeric>
#include <random>

#include "core/error.h"
#include "formats/codec.h"
#include "reference/reference.h"

namespace kvattn::gpu {
namespace {

// So small that a device which flushes subnormal f16 values or scales gets it wrong.
float value_peak(const Format& format) {
  return format.is_minifloat() ? 0x1p-13F * format.minifloat().half_factor() : 0x1p-13F;
}

// All of a kernel's rows against keys in an open tile, a mixed one and a part of one. Decode
// has enough keys to be split and merged. It has the options that a pipeline may be built for.
// For a kernel that rounds K to f16, the keys after the first tile have an offset, which moves its
// reference key.
class Question {
 public:
  Question(const AttentionKernel& kernel, const Problem& like)
      : value_peak_(value_peak(*like.v.format)) {
    const int64_t heads = std::gcd(kernel.rows, 4);
    const int64_t queries = kernel.rows / heads;
    const int64_t keys = (kernel.is_decode ? kLeastSplitKeys : 2 * kernel.keys) + queries + 1;
    attention_.q = add(formats::f32, heads, queries, like.k.size);
    const bool has_reference = kernel.key_arithmetic == std::string_view("f16");
    attention_.k = add(*like.k.format, 1, keys, like.k.size, 2, has_reference ? kernel.keys : keys);
    attention_.v = add(*like.v.format, 1, keys, like.v.size, value_peak_);
    if (like.key_means) means_ = add(formats::f16, 1, ceil_div(keys, kPageTokens), like.k.size);
    if (like.mask) attention_.mask = add(*like.mask.format, 1, queries, keys);
    attention_.softcap = like.softcap != 0 ? 3 : 0;
    attention_.alibi_max_bias = like.alibi_max_bias > 0 ? 20 : 0;
    attention_.output = add(formats::f32, heads, queries, like.v.size);
    attention_.scale = kva_usual_scale(like.k.size);
    attention_.window = KVA_WINDOW_CAUSAL;
  }

  // The mean square of an output if all keys had one weight, which is the least that it can be.
  [[nodiscard]] double least_mean_square() const {
    return value_peak_ * value_peak_ / 3 / static_cast<double>(attention_.v.tokens);
  }

  [[nodiscard]] std::vector<float> expected() const {
    std::vector<std::byte> memory = bytes_;
    const Problem problem = over({.handle = memory.data()}, {});
    reference::create({})->run(problem, {}, {});
    return output_in(memory);
  }

  [[nodiscard]] std::vector<float> answer(const Gpu& gpu, AttentionKernel kernel) const {
    kernel.least_split_keys = kLeastSplitKeys;  // so that a split has several tiles
    // On a queue of its own, since the caller's may be busy.
    const auto destroy = [&](void* queue) noexcept {
      try {
        gpu.destroy_queue(queue);
      } catch (const Error&) {
        // The device has failed, and that is already on its way to the caller.
      }
    };
    const std::unique_ptr<void, decltype(destroy)> queue(gpu.create_queue(), destroy);
    const Device::Memory operands = gpu.allocate(std::ssize(bytes_));
    const Problem problem = over(gpu.at(operands), {.memory = gpu.memory(), .device = &gpu});
    const Plan plan = plan_attention(gpu, problem, kernel);
    const Device::Memory workspace = gpu.allocate(plan.workspace_bytes);
    std::vector<std::byte> memory = bytes_;
    const kva_buffer host{.handle = memory.data()};
    gpu.copy(host, gpu.at(operands), std::ssize(memory), queue.get());
    launch_attention(gpu, problem, plan,
                     {gpu.address(workspace.get()), queue.get(), {}, workspace.get()});
    gpu.copy(gpu.at(operands), host, std::ssize(memory), queue.get());
    return output_in(memory);
  }

 private:
  kva_tensor add(const Format& format, int64_t heads, int64_t tokens, int64_t size, float peak = 2,
                 int64_t first_offset_row = INT64_MAX) {
    const int64_t start = round_up(std::ssize(bytes_), 16);
    const int64_t row = round_up(format.row_bytes(size), 2);
    std::vector<float> values(size);
    bytes_.resize(start + heads * tokens * row);
    for (int64_t at = start; at < std::ssize(bytes_); at += row) {
      const float offset = (at - start) / row >= first_offset_row ? 8 : 0;
      for (float& value : values)
        value = offset + std::uniform_real_distribution<float>(-peak, peak)(engine_);
      if (format.is_uniform()) {
        make_up_codes(format, peak, std::span(bytes_).subspan(at, row));
      } else {
        encode_row(format, values.data(), size, &bytes_[at]);
      }
    }
    return {{.offset = start}, format.number(), 1, heads, tokens, size, 0, row, heads * row};
  }

  void make_up_codes(const Format& format, float peak, std::span<std::byte> row) {
    for (std::byte& codes : row) codes = static_cast<std::byte>(engine_() >> 8);
    const float share = std::uniform_real_distribution<float>(0.75F, 1)(engine_);
    write(row.data(), to_f16(share * peak / static_cast<float>(format.top_code())));
  }

  [[nodiscard]] Problem over(const kva_buffer& memory, Handles handles) const {
    kva_attention attention = attention_;
    kva_tensor means = means_;
    for (kva_tensor* tensor :
         {&attention.q, &attention.k, &attention.v, &attention.mask, &attention.output, &means}) {
      if (tensor->format != 0) tensor->data = {memory.memory, memory.handle, tensor->data.offset};
    }
    handles.takes_uniform_formats = true;
    Problem problem = validate(attention, handles);
    problem.key_means = optional_view_of("key_means", means, handles);
    return problem;
  }

  // It comes last.
  [[nodiscard]] std::vector<float> output_in(const std::vector<std::byte>& memory) const {
    const int64_t start = attention_.output.data.offset;
    std::vector<float> values((memory.size() - start) / sizeof(float));
    decode_row(formats::f32, &memory[start], std::ssize(values), values.data());
    return values;
  }

  float value_peak_;
  std::minstd_rand engine_;
  std::vector<std::byte> bytes_;
  kva_attention attention_{};
  kva_tensor means_{};
};

double error_of(const Gpu& gpu, const AttentionKernel& kernel, const Problem& like) {
  const Question question(kernel, like);
  const std::vector<float> expected = question.expected();
  const std::vector<float> answer = question.answer(gpu, kernel);
  double difference = 0;
  double energy = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(answer[i] - expected[i], 2);
    energy += std::pow(expected[i], 2);
  }
  // A few outputs may all be near zero by chance.
  return difference /
         std::max(energy, question.least_mean_square() * static_cast<double>(expected.size()));
}

}  // namespace

bool answers_rightly(const Gpu& gpu, const AttentionKernel& kernel, const Problem& like,
                     const char* device_name, const char* variant) {
  const double error = error_of(gpu, kernel, like);
  if (error <= (kernel.key_arithmetic == std::string_view("f32") ? 1e-10 : 1e-5)) return true;
  std::fprintf(stderr,
               "kvattn: on %s, the %s kernel for %d rows of size %d is disabled: with K in %s and "
               "V in %s it answered a known problem with an error of %.1e. Please report this, "
               "with the output of `make gpu-check`.\n",
               device_name, variant, kernel.rows, kernel.size, like.k.format->name,
               like.v.format->name, error);
  return false;
}

void fail_without_kernel(const char* device_name) {
  fail(KVA_UNSUPPORTED, "no kernel for this call both fits ", device_name,
       " and has passed its check");
}

}  // namespace kvattn::gpu
