// The calls that work row by row.
#include "fuzz.h"

namespace kvattn::fuzz {
namespace {

kva::Shape few_rows(Input& input, int64_t step) {
  return {input.between(0, 2), input.between(1, 3), input.between(0, 20),
          step * input.between(0, 384 / step)};
}

// A NaN's bits are not promised.
bool same_numbers(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(
      a, b, [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

template <class Call>
void expect_same_result(const kva::Context& context, Operand& written, Call call) {
  const std::vector<std::byte> before = written.bytes;
  const kva_status expected = call(reference().get());
  const std::vector<float> wanted = expected == KVA_OK ? written.values() : std::vector<float>();
  std::ranges::copy(before, written.bytes.begin());
  expect(call(context.get()) == expected, "the reference's status");
  if (expected != KVA_OK) return expect(written.bytes == before, "nothing is written");
  expect(same_numbers(written.values(), wanted), "the reference's values");
}

}  // namespace

void rows(Input& input) {
  enum Action { kEncode, kDecode, kRotate };
  const Action action = input.any_of({kEncode, kEncode, kDecode, kRotate});
  const kva_format coded = action == kRotate ? input.float_format() : input.any_format();
  const kva_format plain = input.float_format();
  const kva::Shape shape =
      few_rows(input, action == kRotate ? 128 : kva::describe(coded).block_values);
  const Operand from(input, action == kDecode ? coded : plain, shape);
  Operand to(input, action == kDecode ? plain : coded, shape, Operand::Use::written);
  if (action == kDecode || input.one_in(2)) {
    from.scramble(input, !input.one_in(3));
  } else if (from.tensor.format == plain) {
    const float spread = input.mostly_float(input.any_of({1.0F, 1e-7F, 1e4F}));
    const bool has_ties = input.one_in(2);
    from.fill([&](const Index&) {
      return spread * (has_ties ? std::round(4 * input.normal()) : input.normal());
    });
  }
  const auto rotation = static_cast<kva_rotation>(input.mostly(input.between(1, 2)));
  expect_same_result(input.context(), to, [&](kva_context* context) {
    if (action == kRotate) return kva_rotate(context, rotation, &from.tensor, &to.tensor, nullptr);
    return (action == kEncode ? kva_encode : kva_decode)(context, &from.tensor, &to.tensor,
                                                         nullptr);
  });
}

void merge(Input& input) {
  const kva::Shape shape = few_rows(input, 1);
  const kva::Shape scalars{shape.batches, shape.heads, shape.tokens};
  std::vector<Operand> owned;
  const auto part = [&](kva_format format, const kva::Shape& own) {
    const Operand& made = owned.emplace_back(input, format, own);
    made.fill([&](const Index&) { return input.normal(); });
    if (input.one_in(8)) made.scramble(input, false);
    return made.tensor;
  };
  std::vector<kva_tensor> outputs(input.between(0, 4));
  std::vector<kva_tensor> log_sum_exps(outputs.size());
  for (kva_tensor& output : outputs) output = part(input.float_format(), shape);
  for (kva_tensor& log_sum_exp : log_sum_exps) log_sum_exp = part(KVA_FORMAT_F32, scalars);
  Operand merged(input, input.float_format(), shape, Operand::Use::written);
  const kva_partials partials{
      sizeof partials,
      std::ssize(outputs),
      outputs.data(),
      log_sum_exps.data(),
      input.one_in(2) ? part(KVA_FORMAT_F32, {.heads = shape.heads}) : kva_tensor{},
      merged.tensor};
  expect_same_result(input.context(), merged,
                     [&](kva_context* context) { return kva_merge(context, &partials, nullptr); });
}

}  // namespace kvattn::fuzz
