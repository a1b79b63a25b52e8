// The vector encoders against the reference ones, byte for byte.
#include <bit>
#include <random>

#include "support.h"

namespace kvattn::testing {
namespace {

KVATTN_TEST_SUITE(Encoders, kCpu | kGpus);

// A kind of row for each token.
float awkward_value(const Index& at, std::mt19937& engine) {
  const float normal = std::normal_distribution<float>()(engine);
  const float sign = normal < 0 ? -1 : 1;
  switch (at.token % 10) {
    case 0: return 0 * sign;
    case 1: return at.i % 32 == 7 ? 127 : std::round(normal * 20) / 2;  // ties in q8_0 and iq4_nl
    case 2: return at.i % 32 < 2 ? 8 * sign : std::round(normal * 2) / 2;  // equal peaks, and ties
    case 3: return at.i % 32 == 0 ? 127 : std::nextafter(std::round(normal * 9) + 0.5F, sign * 999);
    case 4: return std::ldexp(normal, -static_cast<int>(at.token % 150));  // down to subnormals
    case 5: return std::ldexp(normal, -125);  // scales that cannot be inverted
    case 6: return 3;
    case 7: return 900 * normal;
    case 8: return std::abs(normal) < 1 ? 0 * sign : std::abs(normal);
    default: return normal;
  }
}

void expect_same_bytes(const kva::Context& context, const kva_tensor& values, kva_format format) {
  Array ours(format, shape_of(values), KVA_HEAD_MAJOR, 3);
  std::ranges::fill(ours.bytes(), std::byte{0xAB});
  Array expected = ours;
  encode(context, values, ours.tensor());
  reference().encode(values, expected.tensor());
  const auto first_wrong =
      std::ranges::mismatch(ours.bytes(), expected.bytes()).in1 - ours.bytes().begin();
  EXPECT_EQ(first_wrong, std::ssize(ours.bytes()))
      << kva::describe(values.format).name << " to " << kva::describe(format).name << ", size "
      << values.size << ", row " << first_wrong / ours.tensor().token_stride;
}

TEST_P(Encoders, WriteTheReferenceBytes) {
  std::mt19937 engine;
  for (const kva_format source : {KVA_FORMAT_F32, KVA_FORMAT_F16, KVA_FORMAT_BF16}) {
    for (const auto& [tokens, size] : {std::pair{151, 384}, {10, 2176}, {21, 96}, {11, 13}}) {
      const Array values(source, {.tokens = tokens, .size = size});
      fill(values.tensor(), [&](const Index& at) { return awkward_value(at, engine); });
      for (const kva_format format : kva::formats()) {
        if (size % kva::describe(format).block_values == 0)
          expect_same_bytes(context(), values.tensor(), format);
      }
    }
  }
}

TEST_P(Encoders, NarrowEveryKindOfFloatAlike) {
  const Array values(KVA_FORMAT_F32, {.tokens = 5, .size = 1 << 16});
  fill(values.tensor(), [](const Index& at) {
    constexpr std::array<uint32_t, 5> kLowBits{0, 0x1000, 0x3000, 0x8000, 0xEFFF};  // around ties
    return std::bit_cast<float>(static_cast<uint32_t>(at.i) << 16 | kLowBits[at.token]);
  });
  for (const kva_format format :
       {KVA_FORMAT_F32, KVA_FORMAT_F16, KVA_FORMAT_BF16, KVA_FORMAT_F8_E4M3})
    expect_same_bytes(context(), values.tensor(), format);
}

TEST_P(Encoders, DecodeAndRotateAsTheReferenceDoes) {
  std::mt19937 engine;
  const kva::Shape shape{2, 3, 10, 256};
  const Array ours(KVA_FORMAT_F32, shape);
  const Array expected(KVA_FORMAT_F32, shape);
  for (const kva_format format : kva::formats()) {
    const Array cache(format, shape);
    fill(cache.tensor(), [&](const Index& at) { return awkward_value(at, engine); });
    decode(context(), cache.tensor(), ours.tensor());
    reference().decode(cache.tensor(), expected.tensor());
    EXPECT_TRUE(same_bits(values_of(ours.tensor()), values_of(expected.tensor()))) << format;
    const kva_rotation rotation = format % 2 == 0 ? KVA_ROTATE_TURBO : KVA_ROTATE_TURBO_INVERSE;
    rotate(context(), rotation, ours.tensor(), ours.tensor());
    reference().rotate(rotation, expected.tensor(), expected.tensor());
    EXPECT_TRUE(same_bits(values_of(ours.tensor()), values_of(expected.tensor()))) << format;
  }
}

TEST_P(Encoders, RowsWithoutValuesNeedNoMemory) {
  for (const kva_format format : {KVA_FORMAT_F32, KVA_FORMAT_F16}) {
    kva_tensor rows = kva::tensor(nullptr, format, {.tokens = 3, .size = 0});
    rows.data.memory = context().info().memory;
    EXPECT_EQ(kva_encode(context().get(), &rows, &rows, nullptr), KVA_OK);
    EXPECT_EQ(kva_decode(context().get(), &rows, &rows, nullptr), KVA_OK);
    EXPECT_EQ(kva_rotate(context().get(), KVA_ROTATE_TURBO, &rows, &rows, nullptr), KVA_OK);
  }
}

TEST_P(Encoders, RefuseALateBadValueBeforeWriting) {
  for (const float bad : {NAN, -INFINITY, 1e8F}) {
    const Array values(KVA_FORMAT_F32, {.tokens = 40, .size = 96});
    fill(values.tensor(), [&](const Index& at) { return at.token == 39 && at.i == 95 ? bad : 1; });
    Array cache(KVA_FORMAT_Q4_0, shape_of(values.tensor()));
    expect_refusal([&] { encode(context(), values.tensor(), cache.tensor()); },
                   "token 39, index 95");
    EXPECT_THAT(cache.bytes(), Each(std::byte{0}));
  }
}

TEST_P(Encoders, RefuseOverflowInAFloatFormatOnRequest) {
  const kva_launch strict{.struct_size = sizeof strict, .flags = KVA_LAUNCH_REQUIRE_FINITE};
  const kva::Shape shape{.tokens = 2, .size = 128};
  const Array source(KVA_FORMAT_F32, shape);
  const int64_t bytes = 2 * kva::row_bytes(KVA_FORMAT_F32, 128);
  const kva::Buffer memory(context(), 2 * bytes);
  kva_tensor from = source.tensor();
  from.data = memory.at(0);
  kva_tensor to = kva::tensor(nullptr, KVA_FORMAT_F16, shape);
  to.data = memory.at(bytes);
  for (const auto convert : {&kva::Context::encode, &kva::Context::decode}) {
    const auto call = [&](float first, float last) {
      fill(source.tensor(),
           [&](const Index& at) { return at.token == 1 && at.i == 127 ? last : first; });
      context().copy(source.tensor().data, from.data, bytes);
      (context().*convert)(from, to, &strict);
      context().synchronize();
    };
    call(1, 65519);
    for (const float bad : {NAN, -65520.0F})
      expect_refusal([&] { call(2, bad); }, "token 1, index 127; f16 needs finite values within");
    std::array<uint16_t, 256> written{};
    context().copy(to.data, {.handle = written.data()}, sizeof written);
    EXPECT_EQ(written.front(), 0x3C00);  // 1
    EXPECT_EQ(written.back(), 0x7BFF);   // 65,504
  }
}

}  // namespace
}  // namespace kvattn::testing
