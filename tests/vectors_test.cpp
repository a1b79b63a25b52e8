// Against what ggml and the turbo fork produce; see vectors/README.md.
#include <cstring>
#include <fstream>

#include "support.h"

namespace kvattn::testing {
namespace {

// The array's data, without its header.
template <class T>
std::vector<T> load(const std::string& name) {
  std::ifstream file(KVATTN_VECTORS "/" + name + ".npy", std::ios::binary);
  const std::vector<unsigned char> bytes(std::istreambuf_iterator<char>(file), {});
  if (bytes.empty()) throw std::runtime_error("cannot read " + name);
  const size_t start = 10 + bytes.at(8) + 256 * bytes.at(9);
  std::vector<T> values((bytes.size() - start) / sizeof(T));
  std::memcpy(values.data(), &bytes.at(start), values.size() * sizeof(T));
  return values;
}

template <class T>
kva_tensor rows(const std::vector<T>& data, kva_format format = KVA_FORMAT_F32) {
  return kva::tensor(data.data(), format, {.tokens = 64, .size = 256});
}

class Codec : public ::testing::TestWithParam<kva_format> {
 protected:
  static std::string file(const std::string& part) {
    switch (GetParam()) {
      case KVA_FORMAT_F32: return "input";
      case KVA_FORMAT_TURBO3: return "turbo3_revB_" + part;
      case KVA_FORMAT_TURBO4: return "turbo4_revB_" + part;
      case KVA_FORMAT_TURBO3A: return "turbo3_revA_" + part;
      case KVA_FORMAT_TURBO4A: return "turbo4_revA_" + part;
      default: return kva::describe(GetParam()).name + ("_" + part);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, Codec, ::testing::ValuesIn(kva::formats()), [](const auto& format) {
  return std::string(kva::describe(format.param).name);
});

TEST_P(Codec, EncodesBitForBit) {
  const auto expected = load<uint8_t>(file("bytes"));
  const int64_t row_bytes = kva::row_bytes(GetParam(), 256);
  ASSERT_EQ(std::ssize(expected), 64 * row_bytes);
  const std::vector<uint8_t> bytes(expected.size(), 0xAB);
  kva::Context().encode(rows(load<float>("input")), rows(bytes, GetParam()));
  const int64_t first_wrong = std::ranges::mismatch(bytes, expected).in1 - bytes.begin();
  EXPECT_EQ(first_wrong, std::ssize(bytes)) << "in row " << first_wrong / row_bytes;
}

TEST_P(Codec, DecodesBitForBit) {
  EXPECT_TRUE(same_bits(values_of(rows(load<uint8_t>(file("bytes")), GetParam())),
                        load<float>(file("decoded"))));
}

TEST(Rotation, MatchesBitForBitEvenInPlace) {
  for (const auto& [rotation, file] :
       {std::pair{KVA_ROTATE_TURBO, "turbo_rotate_forward"},
        std::pair{KVA_ROTATE_TURBO_INVERSE, "turbo_rotate_inverse"}}) {
    const auto values = load<float>("input");
    kva::Context().rotate(rotation, rows(values), rows(values));
    EXPECT_TRUE(same_bits(values, load<float>(file))) << file;
  }
}

// ggml's operands for one case, which all have three queries.
struct Recorded {
  Recorded(const std::string& name, const Case& spec)
      : q(load<float>("attn_" + name + "_q")),
        out(load<float>("attn_" + name + "_out")),
        k(load<std::byte>("attn_" + name + "_k")),
        v(spec.v_inside_k ? k : load<std::byte>("attn_" + name + "_v")),
        attention(kva::attention(
            kva::tensor(q.data(), KVA_FORMAT_F32, {spec.batches, spec.heads, 3, spec.key_size}),
            kva::tensor(k.data(), spec.k_format,
                        {spec.batches, spec.kv_heads, spec.keys, spec.key_size}),
            kva::tensor(v.data(), spec.v_format,
                        {spec.batches, spec.kv_heads, spec.keys, spec.value_size}),
            kva::tensor(out.data(), KVA_FORMAT_F32,
                        {spec.batches, spec.heads, 3, spec.value_size}))) {
    attention.scale = 0.125;
    attention.precision = KVA_PRECISION_EXACT;
    if (spec.v_inside_k) {
      attention.v = attention.k;
      attention.v.size = spec.value_size;
    }
    if (name == "plain") return;
    mask = load<uint16_t>("attn_" + name + "_mask");
    attention.mask = kva::tensor(mask.data(), KVA_FORMAT_F16,
                                 {spec.mask_heads, spec.mask_heads, 3, spec.keys}, KVA_HEAD_MAJOR);
  }

  [[nodiscard]] double error(const kva::Context& context) const {
    return compare(solve(context, attention), {values_of(attention.output), {}, attention.v.size})
        .mean;
  }

  std::vector<float> q, out;
  std::vector<std::byte> k, v;
  std::vector<uint16_t> mask;
  kva_attention attention;
};

constexpr kva_format kF32 = KVA_FORMAT_F32;

KVATTN_TEST_SUITE(Ggml, kCpu | kGpus | kReference);

TEST_P(Ggml, Plain) {
  const Recorded recorded("plain", {.kv_heads = 2,
                                    .keys = 19,
                                    .key_size = 32,
                                    .value_size = 32,
                                    .k_format = kF32,
                                    .v_format = kF32});
  EXPECT_LT(recorded.error(context()), 1e-10);
}

TEST_P(Ggml, MaskAlibiCapAndSinks) {
  Recorded recorded("full", {.batches = 4,
                             .heads = 6,
                             .kv_heads = 2,
                             .keys = 21,
                             .key_size = 32,
                             .value_size = 64,
                             .k_format = kF32,
                             .v_format = kF32,
                             .mask_heads = 2});
  const auto sinks = load<float>("attn_full_sinks");
  recorded.attention.sinks = kva::tensor(sinks.data(), kF32, {.heads = 6});
  recorded.attention.scale = 0.25;
  recorded.attention.alibi_max_bias = 8;
  recorded.attention.softcap = 3;
  EXPECT_LT(recorded.error(context()), 1e-10);
}

TEST_P(Ggml, QuantizedPair) {
  const Recorded recorded("quant", {.heads = 8,
                                    .kv_heads = 2,
                                    .keys = 45,
                                    .key_size = 64,
                                    .value_size = 64,
                                    .k_format = KVA_FORMAT_Q8_0,
                                    .v_format = KVA_FORMAT_Q4_0});
  EXPECT_LT(recorded.error(context()), 5e-4);  // ggml rounds Q to 8 bits
}

TEST_P(Ggml, ValuesInsideKeys) {
  const Recorded recorded("mla", {.keys = 21,
                                  .key_size = 96,
                                  .value_size = 64,
                                  .k_format = kF32,
                                  .v_format = kF32,
                                  .v_inside_k = true});
  EXPECT_LT(recorded.error(context()), 1e-10);
}

}  // namespace
}  // namespace kvattn::testing
